"""`LocalRuntime`: a simulated federation, in the user's process or on Ray.

`runtime` starts a `run`, which takes the aggregator's steps itself and gives the others to `sites`,
or to those in `ray`. `snapshots` keeps copies of the state where a user may ask for them.
"""
