"""Every decision, with no I/O and no clock: events and the time come in, commands go out."""
