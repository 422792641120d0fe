"""What really leaves a node."""

import zlib


def every_byte(packed, blob_store):
    skeleton, *buffers = (
        blob_store.get(blob).tobytes() for blob in (packed.skeleton, *packed.buffers)
    )
    return b"".join([zlib.decompress(skeleton[1:]) if skeleton[:1] == b"z" else skeleton, *buffers])
