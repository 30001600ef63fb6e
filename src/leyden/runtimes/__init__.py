"""The machine, and the servers that are started on it."""
