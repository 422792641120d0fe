"""Every call that only Linux has, so that the rest can run on a laptop.

Each module here can be *imported* on any system, which is why `fcntl` and `resource` are imported
inside the functions that use them. Only nodes and their workers may *call* the functions, unless a
docstring says what happens elsewhere.

Nodes need Linux 5.3 (for `pidfd_open`), and glibc 2.27 or musl (for `memfd_create`).
"""
