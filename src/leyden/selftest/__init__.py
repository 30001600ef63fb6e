"""Checks of the GPU back end that need no model, no network and no package besides NumPy, Triton and torch."""
