"""Starts an Envoy: its folder, its link and its monitoring port."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext

from convoyfl.envoy.journal import Journal
from convoyfl.envoy.plan import EnvoyPlan
from convoyfl.envoy.shell import Envoy
from convoyfl.node.folder import doorbell, locked
from convoyfl.node.supervisor import leftovers
from convoyfl.transport.transfer import together


async def serve(plan: EnvoyPlan, on_ready: Callable[[], None]) -> None:
    """Run until cancelled. `on_ready` is called once the Director has first answered."""
    with locked(plan.folder, "Envoy"), closing(Journal(plan.folder, is_node=True)) as journal:
        leftovers.sweep(plan.folder / "workers")
        envoy = Envoy(plan, journal)

        async def announce() -> None:
            await envoy.link.connected.wait()
            on_ready()

        try:
            with doorbell(plan.folder, envoy.operator_decided), _monitored(plan, envoy):
                await together(
                    envoy.link.hold(),
                    envoy.load.keep_sampling(),
                    journal.keep_scrubbing(),
                    announce(),
                )
        finally:
            await envoy.close()


def _monitored(plan: EnvoyPlan, envoy: Envoy) -> AbstractContextManager[None]:
    """Serves metrics and probes within the block, if the settings name a port."""
    if plan.settings.monitoring_port is None:
        return nullcontext()
    # Imported here, so that an Envoy without the port does not load the metrics library.
    from convoyfl.envoy.metrics import EnvoyMetrics
    from convoyfl.node.monitoring.metrics import node_registry
    from convoyfl.node.monitoring.port import operators_port

    registry = node_registry("envoy", plan.folder)
    metrics = EnvoyMetrics(envoy.core, envoy.link, plan.identity, registry)
    envoy.reporter.observer = metrics.observe
    connected = envoy.link.connected
    return operators_port(
        plan.settings.monitoring_host,
        plan.settings.monitoring_port,
        registry,
        lambda: None if connected.is_set() else "The Envoy is not connected to its Director.",
    )
