"""Brings a worker back to where it was, exactly, or says what stands in the way.

A worker's memory has two layers. The **first build** is what the imports and the
private-attributes callable make; a new worker can make it again. On top of it lie the **changes**
that steps have made since. So a restart goes:

    build again          `chance` repeats what was left to chance, and `outputs` shields files
    check the build      `first_build` numbers every object, and `fingerprints` compares them
    apply the changes    `reader` patches, in place, what `writer` saved after the last task

Patching in place is what makes this work for objects that cannot be copied: whatever pointed at a
model, from a closure, an optimizer or C code, still does. `kinds` knows how to look into, save and
patch each kind of object. What is special about a library is in its adapter, in `frameworks`.
"""
