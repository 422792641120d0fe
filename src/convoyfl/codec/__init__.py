"""State to bytes and back, without ever running what the bytes say.

`encoder` turns values into a skeleton, whose nodes `grammar` lists, and raw `buffers`. `decoder`
turns them back. Both ask `vocabulary` what a state may name, and the encoder asks `guard` what may
leave this node. What is special about a library comes from its `adapter`, found by `libraries`.
`closures` finds lambdas in the source, and `advice` works out the cure for a `refusal`.

    blob_store, mapped              the files that hold the buffers
    names, closures                 how our own names, and lambdas, are spelt in a state
    refusal, advice, trial          why a value may not travel, and a cure that has been tried
    copying, local, inspector       the same for values that stay on one machine
    walk, views, classes, code      looking into values without encoding them
    generators                      the random generators of the whole process
"""
