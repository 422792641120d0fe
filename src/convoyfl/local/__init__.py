"""`LocalRuntime`: a simulated federation, in the user's process or on Ray."""
