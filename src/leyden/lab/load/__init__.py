"""Sends the requests of a workload to a server, and times them."""
