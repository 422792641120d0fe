"""A function that takes its process down, as a library's faulty C code would."""

import ctypes


def segfault():
    ctypes.string_at(0)
