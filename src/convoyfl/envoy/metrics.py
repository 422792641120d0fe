"""An Envoy's metrics. They stay at the site, and hold nothing that a step computed."""

from collections.abc import Callable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from convoyfl.core.envoy.site import EnvoyCore
from convoyfl.core.envoy.worker import WorkerState
from convoyfl.envoy.link import Link
from convoyfl.errors import Kind
from convoyfl.node.monitoring.metrics import SECONDS_BUCKETS
from convoyfl.protocol.jobs import Failed, TaskDone
from convoyfl.transport import certificates
from convoyfl.transport.identity import Identity


class EnvoyMetrics:
    """Gauges are read when they are scraped. The rest is counted by `observe`."""

    def __init__(
        self, core: EnvoyCore, link: Link, identity: Identity, registry: CollectorRegistry
    ) -> None:
        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"convoy_envoy_{name}", text, registry=registry).set_function(read)

        def is_deciding() -> bool:
            return core.consent is not None and core.consent.answer == "deciding"

        def expiry() -> float:
            assert identity.credentials  # read anew each time, as renewal replaces them
            return certificates.read(identity.credentials.certificate).expires.timestamp()

        gauge("connected", "Whether the Director answers.", link.connected.is_set)
        gauge("in_run", "Whether the site takes part in a run.", core.is_willing)
        gauge("busy", "Whether a task is running.", lambda: core.worker is WorkerState.BUSY)
        gauge("deciding", "Whether a run awaits approval, or its packages.", is_deciding)
        if identity.credentials:
            text = "When the site's certificate expires."
            gauge("certificate_expiry_timestamp_seconds", text, expiry)
        self._tasks = Histogram(
            "convoy_envoy_task_seconds",
            "The time that finished tasks spent in their steps.",
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self._failures = Counter(
            "convoy_envoy_failures", "Failures at this site.", ["kind"], registry=registry
        )
        for kind in get_args(Kind):  # from 0, or Prometheus cannot see the first increase
            self._failures.labels(kind)

    def observe(self, outcome: TaskDone | Failed) -> None:
        if isinstance(outcome, Failed):
            self._failures.labels(outcome.kind).inc()
        else:
            self._tasks.observe(outcome.seconds)
