"""The router that `leyden up` puts in front of several servers."""
