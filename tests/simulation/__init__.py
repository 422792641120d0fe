"""The real cores, and the Director's real `Hub`, on a simulated clock, network, disk and workers.

world                            a federation in virtual time; start here
director, journal, aggregators   the Director's machine
envoy                            a site's machine
network, process                 time, messages and crashes
histories, old_copies            the faults, drawn from a seed
invariants                       the promises that must hold through them
"""
