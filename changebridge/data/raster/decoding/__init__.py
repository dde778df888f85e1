"""Turns the values of label rasters into class indices."""
