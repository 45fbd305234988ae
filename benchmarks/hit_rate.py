"""The prefix hit rate of two prefill workers on a Mooncake trace, beside two yardsticks."""

import argparse
import asyncio
import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import grpc

from kvrelay.bench.replay import replay
from kvrelay.bench.traces import read_trace
from kvrelay.bench.workloads import Timing
from kvrelay.proto.v1.inference_pb2 import GenerateRequest
from kvrelay.proto.v1.inference_pb2_grpc import InferenceStub
from support.processes import Served
from support.tiny import save_model

LENGTH_SCALE = 1 / 32  # a block of the trace becomes one page


async def send_prompts(address, args):
    """Over gRPC and with one token each: replies would only cost time."""

    async def complete(prompt, _):
        request = GenerateRequest(token_ids={"ids": prompt}, sampling={"max_tokens": 1})
        sent_s = time.perf_counter()
        (response,) = [response async for response in InferenceStub(channel).Generate(request)]
        return Timing(sent_s, (time.perf_counter(),), 1, response.usage.cached_tokens)

    async with grpc.aio.insecure_channel(address) as channel:
        figures, _ = await replay(complete, read_trace(args.trace), LENGTH_SCALE, args.time_scale)
    return figures


def hit_percent(model, args, workers, pool_tokens, placement):
    flags = [f"--prefill-workers={workers}", f"--kv-cache-tokens={pool_tokens}"]
    flags += [f"--placement={placement}", "--disaggregate=always"]
    with redirect_stdout(io.StringIO()), Served(model, *flags) as cluster:
        figures = asyncio.run(send_prompts(cluster.grpc_address, args))
        computed = [worker["prompt_tokens_computed"] for worker in cluster.workers("prefill")]
    percent = figures["prefix_hit_percent"]
    print(f"{workers} by {placement}: {percent:.2f}% hits, {computed} tokens computed", flush=True)
    return percent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--pool-tokens", type=int, default=65536, help="of each of the two")
    parser.add_argument("--time-scale", type=float, default=0.1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shape = {"vocab_size": 30_000, "max_position_embeddings": 8192, "num_hidden_layers": 1}
        model = save_model(Path(folder), "llama", **shape)
        low = hit_percent(model, args, 2, args.pool_tokens, "round-robin")
        ours = hit_percent(model, args, 2, args.pool_tokens, "cost")
        high = hit_percent(model, args, 1, 2 * args.pool_tokens, "cost")
    print(f"Placing by cost closes {(ours - low) / (high - low):.0%} of the gap.")


if __name__ == "__main__":
    main()
