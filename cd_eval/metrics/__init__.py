"""Detection metrics, image quality metrics and statistics."""
