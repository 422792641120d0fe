"""Files that must survive a crash: blobs, and small private files. Every process may use these.

`blob_file` writes and hashes one blob, over one of the `spares` if it can, and `blobs` looks after
a folder of them. `files` is for all other files, and `faults` words what a disk has refused.
"""
