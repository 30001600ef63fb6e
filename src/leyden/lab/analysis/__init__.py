"""From recorded requests to figures, verdicts and claims."""
