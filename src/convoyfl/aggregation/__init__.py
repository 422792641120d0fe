"""Combining the sites' values into one."""
