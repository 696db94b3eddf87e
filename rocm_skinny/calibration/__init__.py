"""Check and race tiles on the user's GPU, so that the kernels run only where they win."""
