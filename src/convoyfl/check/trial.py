"""Loads a site's private attributes as a worker would, in a process of its own.

Reads a `PrivateSource` from stdin, and writes each attribute's name and type to a file.
"""

import json
import sys
import traceback
from pathlib import Path

import msgspec

from convoyfl.errors import FlowError
from convoyfl.protocol.jobs import PrivateSource
from convoyfl.protocol.messages import Bundle
from convoyfl.worker.authorship import is_our_code
from convoyfl.worker.sources import participant_from


def main(site: str, out: str) -> None:
    source = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=PrivateSource)
    try:
        attributes = participant_from(source, site, Bundle([], "", "")).load_private_attributes()
    except FlowError as error:
        sys.exit(str(error))
    except Exception as error:
        # Without the frames that lead into the operator's code, which only hide it.
        frames = error.__traceback__
        while frames and is_our_code(frames.tb_frame.f_code):
            frames = frames.tb_next
        sys.exit("".join(traceback.format_exception(type(error), error, frames)).rstrip())
    types = {name: type(value).__name__ for name, value in attributes.items()}
    Path(out).write_text(json.dumps(types))


if __name__ == "__main__":
    main(*sys.argv[1:])
