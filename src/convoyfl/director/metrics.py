"""The Director's metrics. Gauges are read from the core when they are asked for."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from convoyfl.director.hub import Hub
from convoyfl.director.members import Register
from convoyfl.errors import Kind
from convoyfl.node.monitoring.metrics import SECONDS_BUCKETS
from convoyfl.protocol.events import Ended, Event, FailureNoted, RoundJoined
from convoyfl.protocol.messages import ENDED


class DirectorMetrics(Collector):
    """Counts the runs' events, and gives Prometheus the gauges."""

    def __init__(self, hub: Hub, register: Register, registry: CollectorRegistry) -> None:
        self._hub = hub
        self._register = register
        self._ended = Counter(
            "convoy_runs_ended", "Runs that have ended.", ["status"], registry=registry
        )
        self._failures = Counter(
            "convoy_failures", "Failures, survived or not.", ["kind"], registry=registry
        )
        self._absences = Counter(
            "convoy_absences", "Rounds joined without a site.", ["site"], registry=registry
        )
        self._rounds = Histogram(
            "convoy_round_seconds",
            "From the opening of a joined round to its last result.",
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        # A series must start at 0, or Prometheus cannot see its first increase.
        for status in ENDED:
            self._ended.labels(status)
        for kind in get_args(Kind):
            self._failures.labels(kind)
        registry.register(self)

    def observe(self, run: str, event: Event) -> None:
        match event:
            case FailureNoted():
                self._failures.labels(event.failure.kind).inc()
            case Ended():
                self._ended.labels(event.kind).inc()
            case RoundJoined(attendance):
                times = (timing.took for timing in attendance.reported.values() if timing)
                self._rounds.observe(max(times, default=0))
                for site in attendance.reported:
                    self._absences.labels(site)  # starts its series at 0
                for site in attendance.absent:
                    self._absences.labels(site).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield self._site_gauge()
        yield from self._run_gauges()

    def _site_gauge(self) -> GaugeMetricFamily:
        up = GaugeMetricFamily("convoy_site_up", "Whether a site is online.", labels=["site"])
        for site in self._register.sites():
            presence = self._hub.core.presence.get(site)
            up.add_metric([site], presence is not None and presence.is_up)
        return up

    def _run_gauges(self) -> list[GaugeMetricFamily]:
        core = self._hub.core
        running = [run for run in core.active.values() if run.state.status == "running"]
        runs = GaugeMetricFamily("convoy_runs", "Runs that have not ended.", labels=["status"])
        runs.add_metric(["running"], len(running))
        runs.add_metric(["queued"], len(core.active) - len(running) + len(core.queue))
        joined = _by_run("convoy_run_rounds", "Rounds that a running run has joined.")
        waited = _by_run(
            "convoy_run_wait_seconds", "The age of its open round or its aggregator step."
        )
        short = _by_run("convoy_run_short_of_sites", "Whether its round needs sites that are away.")
        for run in running:
            state = run.state
            is_short = state.collecting is not None and run.rounds.short_since is not None
            joined.add_metric([state.id], state.joined)
            waited.add_metric([state.id], self._hub.now() - run.since)
            short.add_metric([state.id], is_short)
        return [runs, joined, waited, short]


def _by_run(name: str, description: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, description, labels=["run"])
