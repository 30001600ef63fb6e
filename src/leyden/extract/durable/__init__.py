"""Has tasks answered through Temporal, and keeps the answers, so that a run survives the death of any process."""
