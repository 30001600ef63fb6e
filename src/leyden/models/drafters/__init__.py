"""Small models that guess the next tokens for the main one to check."""
