"""Computing a plan. Nothing here knows a queue or the cache's policy."""
