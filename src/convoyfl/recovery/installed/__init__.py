"""What steps change in installed libraries, Python's own among them.

A library's globals cannot be watched whole, as the user's are. They are too many, and most that
change are caches, which a new worker fills for itself. But a step gets at them by name, so the
names that the user's functions spell lead to the few that matter:

    `search`    follows those names from the libraries that the user's code imports
    `places`    are what it finds: namespaces and containers, each as it was before any step
    `watch`     compares them after each task, and makes the same edits after a restart
    `loggers`   does that for `logging`, whose objects have no names to be found by

Settings that only a function can read, such as a default dtype, are switches: see `process`.
"""
