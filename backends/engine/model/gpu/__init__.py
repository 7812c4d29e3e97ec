"""The forward pass on a GPU, with Triton kernels and CUDA graphs."""
