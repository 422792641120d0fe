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
from convoyfl.protocol.messages import ENDED
from convoyfl.protocol.reports import Event


class DirectorMetrics(Collector):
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

    def observe(self, event: Event) -> None:
        if event.failure:
            self._failures.labels(event.failure.kind).inc()
        elif event.kind in ENDED:
            self._ended.labels(event.kind).inc()
        elif event.kind == "round_joined":
            reported = event.data["reported"]
            self._rounds.observe(max((took for took, _ in reported.values()), default=0))
            for site in (*reported, *event.data["absent"]):
                self._absences.labels(site).inc(site not in reported)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        core, now = self._hub.core, self._hub.now()
        up = GaugeMetricFamily("convoy_site_up", "Whether a site is online.", labels=["site"])
        for site in self._register.sites():
            link = core.links.get(site)
            up.add_metric([site], bool(link and link.connected and not link.lost))
        runs = GaugeMetricFamily("convoy_runs", "Runs that have not ended.", labels=["status"])
        running = [run for run in core.active.values() if run.state.status == "running"]
        runs.add_metric(["running"], len(running))
        runs.add_metric(["queued"], len(core.active) - len(running) + len(core.queue))
        joined, waited, short = (
            GaugeMetricFamily(f"convoy_run_{name}", text, labels=["run"])
            for name, text in (
                ("rounds", "Rounds that a running run has joined."),
                ("wait_seconds", "The age of its open round or its aggregator step."),
                ("short_of_sites", "Whether its round needs sites that are away."),
            )
        )
        for run in running:
            state, round_ = run.state, run.state.round
            joined.add_metric([state.id], state.joined)
            waited.add_metric([state.id], now - run.since)
            is_open = round_ is not None and not round_.closed
            short.add_metric([state.id], is_open and run.short_since is not None)
        yield from (up, runs, joined, waited, short)
