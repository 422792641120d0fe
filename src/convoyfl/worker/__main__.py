"""A worker's start: `python -m convoyfl.worker CHANNEL LIFELINE PULSE STACK`."""

import sys

from convoyfl.linux import reaper

if __name__ == "__main__":
    channel, lifeline, pulse, stack = map(int, sys.argv[1:])
    reaper.fork_worker(lifeline, not_kept=(channel, pulse, stack))

    # Only now, so that the reaper stays small and has no threads.
    from convoyfl.worker.main import serve

    serve(channel, pulse, stack)
