"""Executes the runs that an experiment profile declares."""
