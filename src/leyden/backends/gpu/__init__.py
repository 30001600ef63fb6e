"""The GPU back end. Only `kernels` and `devices` import Triton or torch, so the rest can size a model anywhere."""
