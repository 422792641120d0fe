"""Lays out the curves of `log_metrics`. Every position is in percent of the chart."""

import math
from dataclasses import dataclass

from convoyfl.errors import AGGREGATOR
from convoyfl.ui.history import OWN_CURVES, Curve

POINTS = 200  # the most that a curve is drawn with


@dataclass(frozen=True)
class Point:
    """What was logged in the rounds up to `round`, since the point before."""

    round: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Series:
    """The curve of one site, or of the aggregator."""

    origin: str
    colour: int
    latest: float
    line: list[tuple[float, float]]
    band: list[tuple[float, float]]  # a polygon around the least and the greatest values


@dataclass(frozen=True)
class Chart:
    """One metric's curves. Each tick is a position and its label."""

    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(curves: dict[str, Curve], sites: list[str]) -> Chart:
    """A site has the same colour in every chart, by its place in `sites`."""
    points = {origin: _thinned(curve) for origin, curve in curves.items()}
    every = [point for each in points.values() for point in each]
    if not every:
        return Chart([], [], [])
    first, last = _x_range(every)
    low, high = _y_range(every)

    def x(round_: float) -> float:
        return round(100 * (round_ - first) / (last - first), 2)

    def y(value: float) -> float:
        return round(100 * (high - value) / (high - low), 2)

    series = []
    for origin, own in points.items():
        latest = curves[origin].sums[-1] / curves[origin].counts[-1]
        line = [(x(point.round), y(point.mean)) for point in own]
        upper_edge = [(x(point.round), y(point.high)) for point in own]
        lower_edge = [(x(point.round), y(point.low)) for point in reversed(own)]
        series.append(Series(origin, _colour(origin, sites), latest, line, upper_edge + lower_edge))
    return Chart(
        series,
        [(x(tick), f"{tick:.0f}") for tick in _ticks(first, last, finest=1)],
        [(y(tick), f"{tick:.8g}") for tick in _ticks(low, high, finest=1e-300)],
    )


def _x_range(points: list[Point]) -> tuple[float, float]:
    first = min(point.round for point in points)
    last = max(point.round for point in points)
    return (first, last) if last > first else (first - 1, last + 1)


def _y_range(points: list[Point]) -> tuple[float, float]:
    """With a margin, and never empty, even for a curve that is flat at 0."""
    low = min(point.low for point in points)
    high = max(point.high for point in points)
    margin = (high - low) / 20 or abs(high) / 10 or 1
    margin = max(margin, abs(high) * 1e-6, 1e-200)  # or the ticks could not be told apart
    return low - margin, high + margin


def _colour(origin: str, sites: list[str]) -> int:
    """The first is the aggregator's. A curve that the sites share has the first site's."""
    if origin == AGGREGATOR:
        return 0
    place = sites.index(origin) if origin in sites else 0
    return 1 + place % OWN_CURVES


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
