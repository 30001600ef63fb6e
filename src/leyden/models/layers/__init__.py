"""The layers that architectures share. Each takes typed settings, and the name under which its weights are stored."""
