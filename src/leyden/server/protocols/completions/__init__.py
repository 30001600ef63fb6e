"""OpenAI's completions, of a text and of a chat."""
