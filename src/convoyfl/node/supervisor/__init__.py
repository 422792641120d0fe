"""Starts, watches and ends worker processes, for the Director and the Envoys alike."""
