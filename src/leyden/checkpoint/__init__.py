"""Find, download, verify and map a publisher's files."""
