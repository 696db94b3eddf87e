"""The Triton kernels: what they can run, how they are built and how they are launched."""
