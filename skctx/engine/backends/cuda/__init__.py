"""The frozen forward pass on Triton kernels and tensor cores, and CUDA graphs for inference and training."""
