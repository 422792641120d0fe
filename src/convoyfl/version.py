"""The versions of the release, of what nodes say to each other, and of what they store."""

__version__ = "0.1.0"

PROTOCOL = 2
STORAGE_FORMAT = 2
