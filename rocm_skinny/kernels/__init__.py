"""The Triton kernels: what they can run, how they are built and how they are launched."""

# Raise this when a change alters the compiled code. Measurements of other versions are not used.
KERNEL_VERSION = 1
