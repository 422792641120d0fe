"""The user's side of a federation: `FederatedRuntime`, and the handles of its runs."""
