"""Reads, aligns, tiles and writes rasters."""
