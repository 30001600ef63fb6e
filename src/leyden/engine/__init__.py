"""The step loop. It sees token ids, never text."""
