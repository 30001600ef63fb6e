"""Deciding each step, and taking in its result. No kernel runs here, and no file is read."""
