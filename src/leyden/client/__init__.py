"""One timed HTTP client for any runtime, and what it needs to know of their dialects."""
