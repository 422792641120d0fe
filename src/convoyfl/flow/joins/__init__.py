"""Decides whether a join may run without some of its sites.

An absence makes `inputs` shorter and shifts its positions. That misleads a join only where it
combines `inputs` with something that still counts or orders *all* the sites. To find such a place,
the join's source is read as Python would run it, but with descriptions in place of values. None of
the user's code is called.

    verdict       the questions that the runtime asks, and the walk over a flow's steps
    fan_outs      what the source says in `require=`
    advice        the messages
    values        the description of a value
    reading       the doubts raised so far, and the loops that are open
    arithmetic    totals, and what may scale them
    sequences     positions, and what may be paired with them
    library       what the functions of Python, NumPy and torch do to both
    memory        variables and attributes
    expressions, callbacks, calls, statements
                  the reader itself, in four layers, each built on the one before
"""
