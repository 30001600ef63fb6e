"""Guards, measures and compares runtimes, over HTTP alone."""
