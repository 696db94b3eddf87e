"""Measuring the kernels beside the stock path."""
