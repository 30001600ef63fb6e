"""The parts of `leyden chat`."""
