"""Collects /metrics from the routers. A gateway counts nothing, so each one gives the same text."""

import asyncio
from collections.abc import Iterable, Mapping

import grpc
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.proto.v1 import metrics_pb2, metrics_pb2_grpc
from kvrelay.services.runtime.network import open_channel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Together these are less than the 10 s for which Prometheus waits.
_OWN_ROUTER_TIMEOUT_S = 5.0
_OTHER_ROUTERS_TIMEOUT_S = 2.0


class _MergedFamilies:
    """A collector of several routers' metrics, with all series of a metric under one heading."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = texts

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for text in self._texts:
            for family in text_string_to_metric_families(text):
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return families.values()


async def collect(channel: grpc.aio.Channel) -> str:
    """Scrapes the gateway's own router, with the workers, and then the routers that it knows."""
    request = metrics_pb2.ScrapeRequest(workers=True)
    own = await metrics_pb2_grpc.MetricsStub(channel).Scrape(request, timeout=_OWN_ROUTER_TIMEOUT_S)
    other_texts = await asyncio.gather(
        *(_scrape_other(router_id, address) for router_id, address in own.other_routers.items())
    )
    texts = {own.router_id: own.text}
    texts.update(zip(own.other_routers, other_texts, strict=True))
    merged = own.text
    if other_texts:
        # The parser is slow for a large cluster, and streams must go on meanwhile.
        encoded = await asyncio.to_thread(generate_latest, _MergedFamilies(texts.values()))
        merged = encoded.decode()
    return merged + _router_up_metric(texts)


async def _scrape_other(router_id: str, address: str) -> str:
    """Returns a router's own metrics, or "" if it does not answer."""
    async with open_channel(address) as channel:
        stub = metrics_pb2_grpc.MetricsStub(channel)
        try:
            reply = await stub.Scrape(metrics_pb2.ScrapeRequest(), timeout=_OTHER_ROUTERS_TIMEOUT_S)
        except grpc.aio.AioRpcError:
            return ""
    # A router that has just died is still listed, and its successor may have its address.
    return reply.text if reply.router_id == router_id else ""


def _router_up_metric(texts: Mapping[str, str]) -> str:
    lines = [
        "# HELP kvrelay_router_up Whether it answered this scrape.\n",
        "# TYPE kvrelay_router_up gauge\n",
    ]
    for router_id, text in texts.items():
        lines.append(f'kvrelay_router_up{{router="{router_id}"}} {1 if text else 0}\n')
    return "".join(lines)
