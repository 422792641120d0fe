"""What processes say to each other, as plain typed data. Nothing here does any work."""
