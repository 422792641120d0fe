"""Lays out the curves of `log_metrics`. Every position is in percent of the chart."""

import math
from dataclasses import dataclass

from convoyfl.errors import AGGREGATOR
from convoyfl.ui.history import OWN_CURVES, Curve

POINTS = 200


@dataclass(frozen=True)
class Point:
    round: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Series:
    origin: str
    colour: int
    latest: float
    line: list[tuple[float, float]]
    band: list[tuple[float, float]]  # around all that the line's means stand for


@dataclass(frozen=True)
class Chart:
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(curves: dict[str, Curve], sites: list[str]) -> Chart:
    """A site has the same colour in every chart, by its place in `sites`."""
    points = {origin: _thinned(curve) for origin, curve in curves.items()}
    every = [point for each in points.values() for point in each]
    if not every:
        return Chart([], [], [])
    first, last = min(p.round for p in every), max(p.round for p in every)
    first, last = (first, last) if last > first else (first - 1, last + 1)
    low, high = min(p.low for p in every), max(p.high for p in every)
    margin = (high - low) / 20 or abs(high) / 10 or 1
    margin = max(margin, abs(high) * 1e-6, 1e-200)  # or the ticks could not be told apart
    low, high = low - margin, high + margin

    def x(round_: float) -> float:
        return round(100 * (round_ - first) / (last - first), 2)

    def y(value: float) -> float:
        return round(100 * (high - value) / (high - low), 2)

    series = [
        Series(
            origin,
            0 if origin == AGGREGATOR else 1 + _place(origin, sites) % OWN_CURVES,
            curves[origin].sums[-1] / curves[origin].counts[-1],
            [(x(p.round), y(p.mean)) for p in own],
            [(x(p.round), y(p.high)) for p in own] + [(x(p.round), y(p.low)) for p in own[::-1]],
        )
        for origin, own in points.items()
    ]
    return Chart(
        series,
        [(x(tick), f"{tick:.0f}") for tick in _ticks(first, last, finest=1)],
        [(y(tick), f"{tick:.8g}") for tick in _ticks(low, high, finest=1e-300)],
    )


def _place(origin: str, sites: list[str]) -> int:
    return sites.index(origin) if origin in sites else 0


def _thinned(curve: Curve) -> list[Point]:
    """Neighbouring rounds merge, and keep their extremes, so that no spike is lost."""
    step = math.ceil(len(curve.rounds) / POINTS)
    parts = (slice(start, start + step) for start in range(0, len(curve.rounds), step))
    return [
        Point(
            curve.rounds[part][-1],
            sum(curve.sums[part]) / sum(curve.counts[part]),
            min(curve.lows[part]),
            max(curve.highs[part]),
        )
        for part in parts
    ]


def _ticks(low: float, high: float, finest: float) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / 6, finest)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10, 20) if power * each >= rough)
    return [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
