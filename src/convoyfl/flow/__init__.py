"""What a flow means: the transition rules, once, for every runtime."""
