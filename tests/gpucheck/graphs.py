"""CUDA graphs against eager steps, and overlapped steps against serial ones."""

from dataclasses import replace

import torch

from kvrelay.engine.batch import PLACEHOLDER
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.device import device_runner, warm_up_sampling
from kvrelay.gpucheck.cases import every_kind_of_layer
from kvrelay.graph.cache_specs import CacheLayout
from kvrelay.graph.graph import Graph
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.probe import RandomWeights
from support.stepping import assert_same_tokens, generate

# They leave one by one, so steps of 5, 4, 3, 2 and 1 tokens use graphs of 6, 4, 4, 2 and 1.
PLAIN = Sampling(2, logprobs=2)
REQUESTS = [
    Request("a", (5,), replace(PLAIN, presence_penalty=1.0, prompt_logprobs=1)),
    Request("b", (7, 8), replace(PLAIN, max_tokens=3)),
    Request("c", (9, 9, 4), replace(PLAIN, max_tokens=4, prompt_logprobs=1)),
    Request("d", (1,), replace(PLAIN, max_tokens=5, temperature=1.0, top_p=0.9, seed=4)),
    Request("e", tuple(range(13)), replace(PLAIN, max_tokens=7, logit_bias=((3, 1.0),))),
]


def check_graphs(device, *, small):
    graph = Graph(every_kind_of_layer())
    layout = CacheLayout.of(graph)
    settings = Settings("float32", "float32", (16,) * len(layout.groups), 64, 32, 1)
    program = Program(graph, layout, RandomWeights(), settings)
    eager, captured = (device_runner(TritonBackend(program, device, 6)) for _ in range(2))
    eager.max_steps_in_flight = 1
    expected, _ = generate(eager, program, REQUESTS)

    captured.backend.warm_up()
    captured.backend.capture_cuda_graphs()
    warm_up_sampling(captured, captured.backend)
    for pages in captured.backend.pages:
        pages.fill_(0xFF)
    if not small:
        torch.cuda.set_sync_debug_mode("error")  # torch raises if a step waits for the device
    got, batches = generate(captured, program, REQUESTS)
    if not small:
        torch.cuda.set_sync_debug_mode("default")

    assert_same_tokens(got, expected)
    fed = [
        batch for batch in batches if all(scheduled.tokens == (PLACEHOLDER,) for scheduled in batch)
    ]
    assert any(len(batch) == 3 for batch in fed), "no step was both padded and fed by the device"
    for group, pages in enumerate(captured.backend.pages):
        given = {
            page for batch in batches for scheduled in batch for page in scheduled.tables[group]
        }
        written = set((pages != 0xFF).any(1).nonzero().flatten().tolist())
        assert written == given | {0}, "padding must write to the null page, and only there"
    return f"{len(batches)} overlapped steps gave the tokens of serial, eager ones"
