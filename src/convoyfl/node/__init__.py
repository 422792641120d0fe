"""What the Director and the Envoys have in common: settings, a journal, supervision, monitoring."""
