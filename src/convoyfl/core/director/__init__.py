"""The Director's decisions. Start with `scheduler`, then `run`, then `rounds`.

state, presence     what it knows: of each run, in the journal; of each Envoy, in memory
scheduler           who is online, and which run has which site
run                 one run, from step to step; `start` and `resume` decide how it begins
rounds              who is asked, and when a round closes; `quorum` has the arithmetic
commands            what it asks its shell to do
recollection        what is committed beside each run, so that old copies are found out
waits               what a run is waiting for, in words
"""
