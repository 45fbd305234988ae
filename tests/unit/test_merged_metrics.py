"""A gateway joins its routers' metrics into one valid scrape."""

import asyncio

import grpc
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from kvrelay.proto.v1 import metrics_pb2, metrics_pb2_grpc
from kvrelay.services.gateway import metrics


def exposition(*router_ids):
    """Returns what one process would expose if it counted for all these routers."""
    registry = CollectorRegistry()
    requests = Counter("requests", "Says # HELP in its help.", ["router"], registry=registry)
    latency = Histogram("latency_seconds", "A histogram.", ["router"], registry=registry)
    for router_id in router_ids:
        requests.labels(router_id).inc(123_456_789)
        latency.labels(router_id).observe(0.3)
    lines = generate_latest(registry).decode().splitlines(keepends=True)
    return "".join(line for line in lines if "_created" not in line)


class Router(metrics_pb2_grpc.MetricsServicer):
    def __init__(self, router_id, other_routers):
        self.router_id = router_id
        self.other_routers = other_routers

    async def Scrape(self, request, context):
        return metrics_pb2.ScrapeResponse(
            router_id=self.router_id,
            text=exposition(self.router_id),
            other_routers=self.other_routers,
        )


def test_each_metric_has_one_heading_and_a_replaced_router_is_down():
    async def start(router):
        server = grpc.aio.server()
        metrics_pb2_grpc.add_MetricsServicer_to_server(router, server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        return server, address

    async def scrape():
        other, other_address = await start(Router("b", {}))
        own, own_address = await start(Router("a", {"b": other_address, "gone": other_address}))
        async with grpc.aio.insecure_channel(own_address) as channel:
            text = await metrics.collect(channel)
        await asyncio.gather(own.stop(None), other.stop(None))
        return text

    merged, _, router_up = asyncio.run(scrape()).partition("# HELP kvrelay_router_up")
    assert merged == exposition("a", "b")
    assert sorted(router_up.splitlines()[2:]) == [
        'kvrelay_router_up{router="a"} 1',
        'kvrelay_router_up{router="b"} 1',
        'kvrelay_router_up{router="gone"} 0',
    ]
