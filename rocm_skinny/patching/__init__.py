"""What patching does to a model's layers, for `patch` and for the vLLM plugin."""
