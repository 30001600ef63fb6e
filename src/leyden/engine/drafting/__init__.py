"""Which tokens are guessed ahead of the model, and how many."""
