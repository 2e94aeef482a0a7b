"""Harmless calls that find out that a service is down, or up again, before the agent does."""

import asyncio

from reach_plugins.breaker.circuits import BreakerSettings, Circuit, Circuits
from reach_sidecar.api import Caller, Services

PROBER = Caller(session="breaker-probe")


async def probe_forever(circuits: Circuits, services: Services) -> None:
    while True:
        pause = 1.0
        for route, tool, settings in services.engine.settings(BreakerSettings):
            if settings.probe and settings.mode == "enforce":
                circuit = circuits.of(route, tool, settings)
                now, pause = services.clock.monotonic(), min(pause, settings.probe.every / 4)
                if circuit.probed_at is None or now - circuit.probed_at >= settings.probe.every:
                    circuit.probed_at = now
                    services.spawn(_probe(circuits, circuit, settings, services))
        await services.clock.sleep(pause)


async def _probe(circuits: Circuits, circuit: Circuit, settings: BreakerSettings, services: Services) -> None:
    assert settings.probe
    try:
        # A probe that hangs has failed by the time the next one is due.
        async with asyncio.timeout(max(settings.probe.every, 1)):
            result = await services.engine.call(settings.probe.tool, settings.probe.args, PROBER)
        if result.refusal and result.plugin:
            return
        failed = result.retryable
    except TimeoutError:
        failed = True
    circuit.failed_probes = circuit.failed_probes + 1 if failed else 0
    if circuit.failed_probes >= settings.probe.failures:
        circuit.working = set()
        circuits.decide(circuit, True, settings)
    elif not failed and circuit.state == "open" and services.clock.monotonic() >= circuit.until:
        circuit.move("test")
        circuits.decide(circuit, False, settings)
