"""The Envoy: a site's long-lived process, which dials the Director and supervises Collaborators.

`core/envoy` decides, and this package acts.

    server, plan                    start an Envoy
    shell                           passes events to the core and carries out its commands
    link, bulk, transfers           the connections to the Director, and what moves over them
    review                          whether the site takes part in a run
    supervision                     the worker's process
    reporting, metrics, load        what the operator and the Director are told of the site
    journal, records, migration     what is committed
    files                           where a run's files lie
    operator                        the operator's commands, which work without a running Envoy
    source_text, exporting          what those show of a run's code, and hand over of its results
"""
