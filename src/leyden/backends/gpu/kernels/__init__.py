"""The Triton kernels. Each sums in an order that is the same however many rows a step has."""
