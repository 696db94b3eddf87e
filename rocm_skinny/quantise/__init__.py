"""Make a `PackedWeight`: by rounding a dense one, or from tensors that are already quantised."""
