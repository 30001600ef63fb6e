"""Files as text, and that text in sections."""
