"""`convoy envoy check`: tries all that a site needs, and says what to fix."""
