"""The service's figures in Prometheus's text format. No label holds anything that a caller chose."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tapewire.app.http.traffic import LATENCY_BOUNDS_S, Tally, Traffic
from tapewire.app.service import Service


class _Figures(Collector):
    def __init__(self, service: Service, traffic: Traffic) -> None:
        self._service = service
        self._traffic = traffic

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        traffic, pool, tenants = self._traffic, self._service.pool, self._service.tenants.values()
        yield CounterMetricFamily("tapewire_frames", "WebSocket frames received.", traffic.frames)
        stalls = CounterMetricFamily("tapewire_stalls", "Connections dropped for stalling.", labels=["phase"])
        for phase in ("headers", "body", "reply"):
            stalls.add_metric([phase], traffic.stalls[phase])
        yield stalls
        actors = [resident.actor for tenant in tenants for resident in tenant.contexts.values()]
        queued = [len(actor.context.engine.scheduler.pending) for actor in [*actors, *(t.formulas for t in tenants)]]
        for name, meaning, value in (
            ("requests_in_flight", "Requests and frames not yet answered.", traffic.in_flight),
            ("connections", "Open connections.", traffic.connections),
            ("contexts", "Contexts.", len(actors)),
            ("queued_ops", "Ops queued or running.", sum(queued)),
            ("memory_limit_bytes", "The value of --memory-limit.", pool.limit),
            ("memory_promised_bytes", "What counts against the limit.", pool.promised + traffic.bodies.arrived[pool]),
            ("memory_live_bytes", "Buffers of 64 KiB or more in use.", pool.live),
            ("memory_idle_bytes", "Buffers kept for reuse.", pool.idle_bytes),
            ("memory_body_bytes", "Request bodies in flight.", traffic.bodies.held(pool)),
        ):
            yield GaugeMetricFamily(f"tapewire_{name}", meaning, value)

    def _requests(self) -> Iterator[Metric]:
        counts = CounterMetricFamily("tapewire_requests", "HTTP requests.", labels=["route", "method", "status"])
        by_route: dict[str, list[Tally]] = {}
        for (route, method, status), tally in self._traffic.tallies.items():
            counts.add_metric([route, method, str(status)], sum(tally.buckets))
            by_route.setdefault(route, []).append(tally)
        latency = HistogramMetricFamily("tapewire_request_seconds", "From headers to last byte.", labels=["route"])
        bounds = [*map(str, LATENCY_BOUNDS_S), "+Inf"]
        for route, tallies in by_route.items():
            totals = accumulate(map(sum, zip(*(tally.buckets for tally in tallies), strict=True)))
            latency.add_metric([route], list(zip(bounds, totals, strict=True)), sum(t.seconds for t in tallies))
        yield counts
        yield latency


def exposition(service: Service, traffic: Traffic) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Figures(service, traffic))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
