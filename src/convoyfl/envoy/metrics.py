"""An Envoy's metrics. They stay at the site, and hold nothing that a step computed."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from convoyfl.core.envoy.site import EnvoyCore
from convoyfl.envoy.link import Link
from convoyfl.errors import Kind
from convoyfl.node.monitoring.metrics import SECONDS_BUCKETS
from convoyfl.protocol.jobs import Failed, TaskDone
from convoyfl.transport import certificates
from convoyfl.transport.identity import Identity


class EnvoyMetrics:
    def __init__(
        self, core: EnvoyCore, link: Link, identity: Identity, registry: CollectorRegistry
    ) -> None:
        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"convoy_envoy_{name}", text, registry=registry)

        def expiry() -> float:
            assert identity.credentials  # read anew each time, as renewal replaces them
            return certificates.read(identity.credentials.certificate).expires.timestamp()

        gauge("connected", "Whether the Director answers.").set_function(link.connected.is_set)
        gauge("in_run", "Whether the site takes part in a run.").set_function(core.is_willing)
        gauge("busy", "Whether a task is running.").set_function(lambda: core.worker == "busy")
        gauge("deciding", "Whether a run awaits approval, or its packages.").set_function(
            lambda: core.consent is not None and core.consent.answer == "deciding"
        )
        if identity.credentials:
            text = "When the site's certificate expires."
            gauge("certificate_expiry_timestamp_seconds", text).set_function(expiry)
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
