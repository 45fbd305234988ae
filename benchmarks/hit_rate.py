"""Measures the prefix hit rate of two prefill workers on a Mooncake trace.

Routing by cost is compared with round robin, and with one worker whose pool is as large as both.
"""

import argparse
import asyncio
import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import grpc

from benchmarks import command
from kvrelay.bench.replay import replay
from kvrelay.bench.traces import Arrival, read_trace
from kvrelay.bench.workloads import Figures, Timing
from kvrelay.proto.v1.inference_pb2 import GenerateRequest
from kvrelay.proto.v1.inference_pb2_grpc import InferenceStub
from support.processes import Served
from support.tiny import save_model

LENGTH_SCALE = 1 / 32  # At this scale, a block of the trace becomes one page.
MODEL_SHAPE = {"vocab_size": 30_000, "max_position_embeddings": 8192, "num_hidden_layers": 1}


async def send_prompts(address: str, arrivals: list[Arrival], time_scale: float) -> Figures:
    """Replays the prompts over gRPC. Each gets one token, since a reply would only cost time."""
    async with grpc.aio.insecure_channel(address) as channel:
        stub = InferenceStub(channel)

        async def complete(prompt: list[int], _reply_tokens: int) -> Timing:
            request = GenerateRequest()
            request.token_ids.ids.extend(prompt)
            request.sampling.max_tokens = 1
            sent_s = time.perf_counter()
            (response,) = [response async for response in stub.Generate(request)]
            return Timing(
                sent_s=sent_s,
                arrivals_s=(time.perf_counter(),),
                output_tokens=1,
                cached_tokens=response.usage.cached_tokens,
            )

        figures, _ = await replay(complete, arrivals, LENGTH_SCALE, time_scale)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--pool-tokens", type=int, default=65536, help="of each of the two workers")
    parser.add_argument("--time-scale", type=float, default=0.1)
    args = parser.parse_args()
    arrivals = read_trace(args.trace)

    def hit_percent(model: Path, *, workers: int, pool_tokens: int, placement: str) -> float:
        flags = [
            f"--prefill-workers={workers}",
            f"--kv-cache-tokens={pool_tokens}",
            f"--placement={placement}",
            "--disaggregate=always",
        ]
        # The server's output is printed when it is stopped, and is not wanted here.
        with redirect_stdout(io.StringIO()), Served(model, *flags) as cluster:
            figures = asyncio.run(send_prompts(cluster.grpc_address, arrivals, args.time_scale))
            computed = [worker["prompt_tokens_computed"] for worker in cluster.workers("prefill")]
        percent = figures["prefix_hit_percent"]
        summary = f"{percent:.2f}% hits, {computed} tokens computed"
        print(f"{workers} by {placement}: {summary}", flush=True)
        return percent

    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder), "llama", **MODEL_SHAPE)
        tokens = args.pool_tokens
        round_robin = hit_percent(model, workers=2, pool_tokens=tokens, placement="round-robin")
        by_cost = hit_percent(model, workers=2, pool_tokens=tokens, placement="cost")
        one_pool = hit_percent(model, workers=1, pool_tokens=2 * tokens, placement="cost")
    gap = one_pool - round_robin
    if gap:
        print(f"Placing by cost closes {(by_cost - round_robin) / gap:.0%} of the gap.")
    else:
        print("Round robin does as well as one pool on this trace, so there is no gap to close.")


if __name__ == "__main__":
    command.run(main)
