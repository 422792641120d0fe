"""The Director's decisions. Start with `scheduler`, then `run`, then `rounds`."""
