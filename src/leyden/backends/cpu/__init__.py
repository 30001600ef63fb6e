"""The CPU back end, on Leyden's own C++ kernels."""
