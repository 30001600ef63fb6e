"""From token ids to reasoning, text and tool calls."""
