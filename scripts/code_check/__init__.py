"""The parts of scripts/check_kernels.py."""
