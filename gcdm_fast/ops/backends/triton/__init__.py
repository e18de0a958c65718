"""The Triton kernels, for GPUs that the CUDA build does not serve."""
