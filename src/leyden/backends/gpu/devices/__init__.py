"""What runs the kernels: a GPU, Triton's interpreter, or nothing at all."""
