"""Each HTTP API, translated to and from the types of `chat`."""
