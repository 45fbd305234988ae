"""Measures the CPU time that a router and a gateway spend on a token and on a request.

The workers are real, but run a model so small that its steps take next to no time.
"""

import argparse
import asyncio
import time
from dataclasses import dataclass

import uvloop

from benchmarks import command
from benchmarks.servers import RunningServer, Server, cpu_s, find_service, kvrelay_server, running

_TINY_SHAPE = {
    "num_hidden_layers": "1",
    "hidden_size": "32",
    "intermediate_size": "32",
    "num_attention_heads": "1",
    "num_key_value_heads": "1",
    "tie_word_embeddings": "false",  # With tied embeddings, it would repeat one token.
}
_REQUEST_CLIENTS = 16


@dataclass(frozen=True)
class Cost:
    """What one load took."""

    wall_s: float
    router_cpu_s: float
    gateway_cpu_s: float
    events: int  # server-sent events that carried tokens


async def run_load(
    started: RunningServer,
    *,
    clients: int,
    prompt_tokens: int,
    reply_tokens: int,
    requests_each: int = 1,
) -> Cost:
    router = find_service(started.process, "router")
    gateway = find_service(started.process, "gateway")

    async def run_client() -> int:
        events = 0
        for _ in range(requests_each):
            timing = await started.target.send(prompt_tokens, reply_tokens)
            events += len(timing.arrivals_s)
        return events

    began_s = time.perf_counter()
    router_before_s = cpu_s(router.pid)
    gateway_before_s = cpu_s(gateway.pid)
    events_by_client = await asyncio.gather(*(run_client() for _ in range(clients)))
    return Cost(
        wall_s=time.perf_counter() - began_s,
        router_cpu_s=cpu_s(router.pid) - router_before_s,
        gateway_cpu_s=cpu_s(gateway.pid) - gateway_before_s,
        events=sum(events_by_client),
    )


async def measure(server: Server, streams: int, reply_tokens: int) -> None:
    async with running(server) as started:
        await run_load(started, clients=streams, prompt_tokens=32, reply_tokens=8)  # warm-up

        cost = await run_load(started, clients=streams, prompt_tokens=32, reply_tokens=reply_tokens)
        tokens = streams * reply_tokens
        print(
            f"{streams} streams of 32 in, {reply_tokens} out, "
            f"at {tokens / cost.events:.2f} tokens an event:"
        )
        _print_cost(cost, count=tokens, unit="token")

        requests_each = streams // 4 + 1
        cost = await run_load(
            started,
            clients=_REQUEST_CLIENTS,
            prompt_tokens=1000,
            reply_tokens=1,
            requests_each=requests_each,
        )
        print(f"{_REQUEST_CLIENTS} clients' requests of 1,000 in, 1 out:")
        _print_cost(cost, count=_REQUEST_CLIENTS * requests_each, unit="request")


def _print_cost(cost: Cost, count: int, unit: str) -> None:
    both_s = cost.router_cpu_s + cost.gateway_cpu_s
    print(
        f"  {count / both_s:,.0f} {unit}s/s a core, for both parts together "
        f"({count / cost.wall_s:,.0f} by the clock)\n"
        f"  a {unit} costs the router {1e6 * cost.router_cpu_s / count:,.0f} µs "
        f"and the gateway {1e6 * cost.gateway_cpu_s / count:,.0f} µs"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.add_argument(
        "--streams", type=command.positive_int, default=128, help="(default %(default)s)"
    )
    parser.add_argument(
        "--tokens",
        type=command.positive_int,
        default=384,
        help="in each reply (default %(default)s)",
    )
    parser.set_defaults(shape=list(_TINY_SHAPE.items()))
    args = parser.parse_args()
    flags = [*command.MODES["disaggregated"], "--max-num-seqs", str(args.streams)]
    with command.model_folder(args) as folder:
        server = kvrelay_server("kvrelay", folder, [*flags, *command.engine_flags(args)])
        uvloop.run(measure(server, args.streams, args.tokens))


if __name__ == "__main__":
    command.run(main)
