"""`kvrelay probe`: a health check, for a container that has no other tool for one."""

import urllib.request
from http.client import HTTPException
from typing import Any

from kvrelay.config.commands import ProbeConfig
from kvrelay.errors import StartError

_TIMEOUT_S = 5.0
_NOT_SERVING = (
    "it answers, and is not serving. Its log says whether it is draining, is a worker that its "
    "routers refuse, or is a router with no decode worker"
)


def probe(config: ProbeConfig) -> None:
    is_gateway = config.target.startswith(("http://", "https://"))
    problem = _http_problem(config.target) if is_gateway else _grpc_problem(config.target)
    if problem:
        raise StartError(f"{config.target} is not ready: {problem}")


def _http_problem(url: str) -> str | None:
    ready_url = url.rstrip("/").removesuffix("/ready") + "/ready"
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        without_proxy.open(ready_url, timeout=_TIMEOUT_S).close()
    except (OSError, ValueError, HTTPException) as error:
        return str(error)
    return None


def _grpc_problem(address: str) -> str | None:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            answer = stub.Check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            return error.details() or error.code().name
    return None if answer.status == answer.SERVING else _NOT_SERVING
