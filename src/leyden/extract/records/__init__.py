"""The user's own records, in place of facts."""
