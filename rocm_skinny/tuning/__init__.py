"""What `tune` and `bench` measure, and how."""
