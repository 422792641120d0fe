"""What a flow means: the transition rules, once, for every runtime.

What users write against:

    spec, steps, participants, policy    `FLSpec`, the decorators, the participants, `Policy`
    metrics, handle                      `log_metrics`, `Run`

What every runtime builds on:

    transitions, sides                   what `self.next` may ask for; running a step
    analysis, source                     what a flow's code shows before it runs
    joins                                whether a join may run without some of its sites
    aggregator_guard                     what the aggregator may hand on of its private data
    options, recording                   the runtimes' keywords; what steps print
"""
