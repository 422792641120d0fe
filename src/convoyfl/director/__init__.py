"""The Director: the one long-lived process that sites and users dial."""
