"""The flow's code on its way from the user's process to a worker."""
