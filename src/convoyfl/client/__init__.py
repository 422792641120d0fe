"""The user's side of a federation: `FederatedRuntime`, and the handles of its runs.

`federated` submits what `shipping` has packed, and returns a `remote_run`. That shows `progress`
while the user waits, and gets the state through `fetching`. All of them reach the Director through
`calls`.
"""
