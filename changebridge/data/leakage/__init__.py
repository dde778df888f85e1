"""Finds imagery that is shared between training and held-out data, by footprint and by content."""
