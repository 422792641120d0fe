"""Plays random histories on all cores: make simulate ARGS="FIRST_SEED COUNT"."""

import argparse
import gc
import multiprocessing
import sys
import time
import traceback
from collections import Counter

from simulation.histories import play_all, sites_for

CHUNK = 500


def play_chunk(seeds):
    try:
        return play_all(seeds)
    except Exception:
        return traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=10_000)
    asked = parser.parse_args()
    if asked.count < 1:
        parser.error("count must be at least 1")
    seeds = range(asked.first, asked.first + asked.count)
    chunks = [seeds[at : at + CHUNK] for at in range(0, len(seeds), CHUNK)]
    counts = Counter()
    began = time.monotonic()
    # Histories are short, so the collector would mostly look at objects that are about to go.
    with multiprocessing.Pool(initializer=gc.set_threshold, initargs=[50_000]) as pool:
        for outcome in pool.imap_unordered(play_chunk, chunks):
            if isinstance(outcome, str):
                sys.exit(outcome)
            counts.update(outcome)
    print(
        f"Passed in {time.monotonic() - began:.1f} s:",
        *(f"{count:,} {name}," for name, count in counts.items()),
        f"up to {max(map(sites_for, seeds)):,} sites",
    )


if __name__ == "__main__":
    main()
