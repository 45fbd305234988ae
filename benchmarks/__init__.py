"""Measuring tools that are no part of the product.

Run one from the repository's root as `python -m benchmarks.NAME`. docs/performance.md has their
methods and most of their figures.

Speed and memory:
    compare     Throughput, latency, start time and memory of kvrelay and other servers.
    report      Nothing new: it prints and draws what `compare` has saved.
    goodput     The highest rate at which a trace's requests are served on time.
    growth      How time and memory grow with ten times the streams, or ten times the prompt.
    steps       The time of a back end's steps, with no server around it.
    perplexity  A model's perplexity on a text, which shows what quantization costs.
    relay       The CPU time that the router and the gateway spend on a token and on a request.
    pace        How busy the host keeps a back end that only waits, and its CPU time a token.
    tool_calls  The CPU time to parse long tool calls, and hostile text, in every format.
    handoff     The latency and the bandwidth of a KV handoff.
    preflight   The time and memory of `kvrelay plan`, and what the checks add to a start.

The GPU's kernels, with no GPU:
    instructions         The instructions in the hot loops of attention.
    matmul_instructions  The same for the quantized matmuls.
    sampler              The tiles that the sampler reads, and its time on the host.
    loading              The host's time to load a rank, against a plain read of its bytes.

KV tiers:
    tier_trace     The tokens computed for a trace that outgrows the pools, and first-token times.
    tier_latency   A long prompt's first token when it is computed, and from each tier.
    tier_overhead  What tiers and audits cost when nothing hits.

Routing and faults:
    placement   The time of a routing decision among 1,000 simulated workers.
    hit_rate    The prefix cache's hit rate on a trace, under each routing policy.
    neighbours  How much a greedy client slows another client down.
    recovery    How long a stream pauses when its decode worker or its router fails.
    chaos       Whether replies stay right, and nothing leaks, under random faults.

`gpu_speed` measures a GPU's steps, and is run by `make gpu-check`. The other modules are shared.
"""

import sys
from pathlib import Path

# Several benchmarks build their models and clusters with the tests' `support` package.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
