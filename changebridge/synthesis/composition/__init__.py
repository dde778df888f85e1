"""Samples new changes, and pastes them onto base pairs."""
