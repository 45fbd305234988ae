"""/metrics: the whole cluster's figures. Gateways count nothing, so each gives the same."""

import asyncio
from collections.abc import Iterable

import grpc

from kvrelay.proto.v1 import metrics_pb2, metrics_pb2_grpc
from kvrelay.services.runtime.network import open_channel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Together less than the 10 s for which Prometheus waits.
_FIRST_TIMEOUT_S, _OTHERS_TIMEOUT_S = 5.0, 2.0
_UP = "# HELP kvrelay_router_up Whether it answered this scrape.\n# TYPE kvrelay_router_up gauge\n"


async def collect(channel: grpc.aio.Channel) -> str:
    """Asks the gateway's own router, and then the others that this one knows."""
    request = metrics_pb2.ScrapeRequest(workers=True)
    first = await metrics_pb2_grpc.MetricsStub(channel).Scrape(request, timeout=_FIRST_TIMEOUT_S)
    others = await asyncio.gather(*(_ask(*other) for other in first.other_routers.items()))
    texts = {first.router_id: first.text, **dict(zip(first.other_routers, others, strict=True))}
    up = "".join(f'kvrelay_router_up{{router="{r}"}} {int(bool(t))}\n' for r, t in texts.items())
    return _join(texts.values()) + _UP + up


async def _ask(router_id: str, address: str) -> str:
    async with open_channel(address) as channel:
        stub = metrics_pb2_grpc.MetricsStub(channel)
        try:
            answer = await stub.Scrape(metrics_pb2.ScrapeRequest(), timeout=_OTHERS_TIMEOUT_S)
        except grpc.aio.AioRpcError:
            return ""
    # A router that has just died is still listed, and its successor may have its address.
    return answer.text if answer.router_id == router_id else ""


def _join(texts: Iterable[str]) -> str:
    """The format wants all of a metric's series together, under one heading."""
    families: dict[str, list[str]] = {}
    for text in texts:
        for family in text.split("# HELP ")[1:]:
            described, typed, series = family.split("\n", 2)
            families.setdefault(typed, [f"# HELP {described}\n{typed}\n"]).append(series)
    return "".join(part for family in families.values() for part in family)
