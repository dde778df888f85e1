"""The charts, galleries and template of the report."""
