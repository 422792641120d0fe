import sys

from convoyfl.worker import keeper

if __name__ == "__main__":
    channel, lifeline, pulse, stack = map(int, sys.argv[1:])
    keeper.fork_worker(lifeline, not_kept=(channel, pulse, stack))

    # Only now, so that the keeper stays small and has no threads.
    from convoyfl.worker.main import serve

    serve(channel, pulse, stack)
