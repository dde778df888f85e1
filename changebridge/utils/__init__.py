"""Files, caches, devices and executors."""
