"""Open-CD as a backend. Its dependencies conflict with ours, so it runs as a child process."""
