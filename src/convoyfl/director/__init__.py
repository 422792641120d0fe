"""The Director: the one long-lived process that sites and users dial.

`core/director` decides, and this package acts.

    server, incoming                  the port, and the check of each call's caller
    site_calls, user_calls            what the calls do
    hub, recorder                     commit the core's decisions, and then carry them out
    aggregators                       the runs' workers
    transfers, lanes, intake          bulk bytes, in bounded memory
    members                           the authority, invitations, and who is enrolled
    journal, records, history         what is committed; `migration` reads format 1
    files                             where a run's files lie
    event_log, metrics                what the operator is told
"""
