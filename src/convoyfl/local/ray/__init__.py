"""`LocalRuntime(backend="ray")`: the simulated sites run in Ray actors.

Aggregator steps stay in the user's process. The sites are dealt out to `num_actors` actors, in
which they take turns. A round is one broadcast in the object store and one call to each actor.

Both ends run the user's own code, so objects travel as pickles and nothing is approved or stored.
A pickle only names most classes and functions, though, and an actor may be on another machine, or
may have imported a module before the user edited it. So code travels too:

    the user's own modules      as source, gathered by `bundle` as it is for a federation
    their outside values        as live objects, again in each run
    what cannot be imported     by value: `__main__`, which may be a notebook, and local definitions
    installed packages          not at all

Which code is needed shows only as objects are pickled, and a later round may need more. Each time
that it grows, the user's process notes a *lesson*. A call to an actor carries those that it lacks.

In the order in which a run meets them:

    cluster     connects to Ray, or starts it on this machine
    pool        the actors, which outlast a run
    sites       one run, as the user's process sees it
    code        watches what is pickled, and makes the lessons
    parcels     the pickles, with large buffers apart
    actor       learns the lessons, and runs the steps of its sites
"""
