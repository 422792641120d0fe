"""What runs in the user's process: the two runtimes, and the handles of their runs."""
