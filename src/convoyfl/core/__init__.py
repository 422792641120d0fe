"""Every decision, with no I/O and no clock: events and the time come in, commands go out.

`director` and `envoy` are the two nodes' state machines. `watchdog` judges a worker for either, and
`past` is how each tells an old copy of the other.
"""
