"""make bench ARGS="rounds faults --repeats 3" prints the tables of docs/performance.md."""

import argparse
import functools
import json
import statistics
import subprocess
import sys

from benchmarks import peers

KB = 0.001
HEART = peers.DRIVER.parents[1] / "heart"
FLOWER, NVFLARE = ("flower", "legacy"), ("nvflare", "collab")

# The label, the figure, our measurement, and the fastest peer for that cell with its rounds.
CELLS = [
    ("round, 4 sites x 1 KB", "round_s", ("deployed", 4, KB, 300), (*FLOWER, 300)),
    ("round, 16 sites x 1 KB", "round_s", ("deployed", 16, KB, 100), (*FLOWER, 100)),
    ("round, 4 sites x 100 MB", "round_s", ("deployed", 4, 100, 8), (*NVFLARE, 5)),
    (
        "coordinator's peak memory there",
        "coordinator_peak_mb",
        ("deployed", 4, 100, 8),
        (*NVFLARE, 5),
    ),
    (
        "submission to the end of round 1",
        "first_round_s",
        ("deployed", 4, KB, 300),
        ("nvflare", "deployed", 3),
    ),
    (
        "`LocalRuntime`, 100 sites x 1 KB",
        "round_s",
        ("simulated", 100, KB, 20),
        ("openfl", "simulated", 8),
    ),
    (
        "`LocalRuntime`, 4 sites x 100 MB",
        "round_s",
        ("simulated", 4, 100, 8),
        ("openfl", "simulated", 8),
    ),
    ("Ray, 100 sites x 1 KB", "round_s", ("on_ray", 100, KB, 20), ("flower", "simulated", 8)),
    ("Ray, 4 sites x 100 MB", "round_s", ("on_ray", 4, 100, 8), ("flower", "simulated", 5)),
]


def in_own_process(module, function, *arguments):
    """So that no measurement inherits another's memory or imports."""
    code = f"import json, benchmarks.{module} as m; print(json.dumps(m.{function}(*{arguments!r})))"
    return json.loads(
        subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]
    )


def spread(values, unit="s"):
    scale, unit = (1000, "ms") if unit == "s" and statistics.median(values) < 1 else (1, unit)
    low, middle, high = (float(f"{scale * f(values):.3g}") for f in (min, statistics.median, max))
    return f"{middle:g} {unit}" + (f" ({low:g} to {high:g})" if len(values) > 1 else "")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*headings):
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))


def rounds(repeats):
    @functools.cache
    def ours(how, repeat):
        return in_own_process("rounds", *how)

    @functools.cache
    def theirs(how, repeat):
        return peers.measure(*how)

    compare = peers.DRIVER.exists()
    print_head("work", "convoyfl", *(["fastest peer", "its figure", "ratio"] if compare else []))
    for label, figure, how, (peer, mode, length) in CELLS:
        own, other, unit = [], [], "MB" if figure.endswith("mb") else "s"
        for repeat in range(repeats):
            own.append(ours(how, repeat)[figure])
            other += [theirs((peer, mode, *how[1:3], length), repeat)] if compare else []
        cells = [label, spread(own, unit)]
        if compare:
            values = [each[figure] for each in other]
            ratio = statistics.median(values) / statistics.median(own)
            cells += [
                f"{peer} {other[0]['version']} `{mode}`",
                spread(values, unit),
                f"{ratio:.1f}x",
            ]
        print_row(*cells)


def timings(module, repeats):
    tries = [in_own_process(module, "measure") for _ in range(repeats)]
    print_head("what", "time")
    for label in tries[0]:
        print_row(label, spread([each[label] for each in tries]))


def faults(repeats):
    timings("faults", repeats)


def calls(repeats):
    timings("ways_in", repeats)


def untuned(repeats):
    print_head("peer as installed, 4 sites x 1 KB", "round", "submission to the end of round 1")
    for peer in ("flower", "nvflare", "openfl"):
        tries = [peers.measure(peer, "deployed", 4, KB, 3, "--defaults") for _ in range(repeats)]
        figures = (spread([each[key] for each in tries]) for key in ("round_s", "first_round_s"))
        print_row(f"{peer} {tries[0]['version']} `deployed`", *figures)


def envoys(repeats):
    print_head(
        "Envoys",
        "round",
        "idle CPU",
        "CPU per site and round",
        "memory per site, idle and busy",
        "all back",
    )
    for count in (10, 100, 1000):
        tries = [in_own_process("many_sites", "measure", count) for _ in range(repeats)]
        of = {key: [each[key] for each in tries] for key in tries[0]}
        idle = spread([100 * share for share in of["idle_cpu"]], "%")
        memory = f"{spread(of['idle_kb'], 'kB')}, {spread(of['busy_kb'], 'kB')}"
        print_row(
            f"{count:,}",
            spread(of["round_s"]),
            idle,
            spread(of["busy_cpu_s"]),
            memory,
            spread(of["back_s"]),
        )


def large(repeats):
    tries = [in_own_process("large_state", "measure") for _ in range(repeats)]
    print_head("whole run", "slowest `run.status`", "Director's peak memory", "an Envoy's")
    units = {key: "MB" if key.endswith("mb") else "s" for key in tries[0]}
    print_row(*(spread([each[key] for each in tries], unit) for key, unit in units.items()))


def network(repeats):
    ways = [(way, who) for way in ("down", "up") for who in ("ours", "bare")]
    print_head("links of 100 ms", *(f"{way}, {who}" for way, who in ways), "cold round: ours, bare")
    for count, megabytes, buffers in ((1, 40, 4), (4, 20, 4), (1, 80, 32)):
        for loss in (0, 0.01):
            of = in_own_process("network", "measure", count, megabytes, loss, buffers, 1 + repeats)
            speeds = (
                spread([count * megabytes / each[way == "up"] for each in of[who][1:]], "MB/s")
                for way, who in ways
            )
            cold = ", ".join(spread([sum(of[who][0])]) for who in ("ours", "bare"))
            label = f"{count} x {megabytes} MB, {loss:.0%} loss, TCP buffers of {buffers} MiB"
            print_row(label, *speeds, cold)


def soak(repeats):
    print_head("after", "Director: memory, descriptors, disk", "Envoy", "round")
    for row in in_own_process("soak", "measure"):
        print_row(*row)


def overload(repeats):
    print_head("rounds in 10 minutes beside 4 busy processes", "failures")
    for _ in range(repeats):
        print_row(*map(str, in_own_process("faults", "under_overload", 10, 4).values()))


def scale(repeats):
    print_head("work", "round", "coordinator's peak memory")
    for label, how in [
        *((f"{n} sites x 100 MB", ("deployed", n, 100, 8)) for n in (2, 8, 32)),
        *([("the heart study", ("heart_study", str(HEART)))] if HEART.exists() else []),
        ("`LocalRuntime`, 4 sites x 100 MB", ("simulated", 4, 100, 8)),
        ("a plain loop with the same copies", ("plain_loop", 4, 100, 8)),
        ("4 sites, torch layers of ResNet-50's sizes", ("on_torch", 4, 0, 8)),
        *(
            (f"`LocalRuntime`, {n:,} sites x 1 KB", ("simulated", n, KB, 5))
            for n in (100, 1000, 10_000)
        ),
    ]:
        tries = [in_own_process("rounds", *how) for _ in range(repeats)]
        peaks = [each["coordinator_peak_mb"] for each in tries if "coordinator_peak_mb" in each]
        print_row(
            label, spread([each["round_s"] for each in tries]), spread(peaks, "MB") if peaks else ""
        )


def main():
    tables = {
        each.__name__: each
        for each in (rounds, faults, untuned, scale, large, envoys, network, calls, soak, overload)
    }
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument(
        "tables", nargs="*", help=f"any of {', '.join(tables)} (default: the first two)"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.tables or ["rounds", "faults"]:
        tables[name](options.repeats)


main()
