"""A worker's start: `python -m convoyfl.worker CHANNEL LIFELINE PULSE STACK`."""

import gc
import sys

from convoyfl.linux import reaper

if __name__ == "__main__":
    channel, lifeline, pulse, stack = map(int, sys.argv[1:])
    reaper.fork_worker(lifeline, not_kept=(channel, pulse, stack))

    # Imported only now, so that the reaper stays small and has no threads. All that this makes
    # lasts as long as the process, so the collector need not look at it, now or later.
    gc.disable()
    from convoyfl.worker.main import serve

    gc.freeze()
    gc.enable()
    serve(channel, pulse, stack)
