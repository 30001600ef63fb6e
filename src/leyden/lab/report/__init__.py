"""Records as people read them: in a terminal, as Markdown or CSV, and as one HTML page."""
