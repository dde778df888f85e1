"""Finds and validates the files of a dataset."""
