"""The child process in which a run's steps execute: an Aggregator or a Collaborator.

`main` takes jobs from the node and gives each to the `aggregator` or the `collaborator`, which
share `role`. `sources` finds the private attributes, and `pulse` shows that the process lives.
`reporting` words a failure, and asks `authorship` whether its message may leave a site. `export` is
a program of its own, for the commands of that name.
"""
