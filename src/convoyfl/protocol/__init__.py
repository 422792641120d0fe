"""What processes say to each other, as plain typed data. Nothing here does any work.

Between whom, and what:

    messages    Envoys and the Director; `rules` is a run's policy
    reports     users and the Director
    events      a run's history, for all who watch it
    jobs        a node and its worker
    names       what may stand as the name of a site, a user or a type
"""
