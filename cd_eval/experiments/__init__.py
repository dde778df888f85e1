"""Experiment profiles, the records of their runs, and the tables made from the records."""
