"""Ingestion, stores and data loaders."""
