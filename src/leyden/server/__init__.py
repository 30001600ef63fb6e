"""HTTP: each protocol translated to and from the types of `chat`."""
