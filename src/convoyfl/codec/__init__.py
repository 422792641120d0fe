"""State to bytes and back, without ever running what the bytes say.

`encoder` turns values into a skeleton, whose nodes `grammar` lists, and raw `buffers`. `decoder`
turns them back. Both ask `vocabulary` what a state may name, and the encoder asks `guard` what may
leave this node. What is special about a library comes from its `adapter`, found by `libraries`.
`closures` finds lambdas in the source, and `advice` works out the cure for a `refusal`.
"""
