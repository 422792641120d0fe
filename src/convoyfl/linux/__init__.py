"""Every call that only Linux has, so that the rest can run on a laptop."""
