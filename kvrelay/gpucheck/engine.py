"""Checks whole steps: CUDA graphs against eager launches, and a reply's bits however it is made."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.runner.device import device_runner
from kvrelay.engine.stepping import generate, new_scheduler
from kvrelay.errors import StartError
from kvrelay.gpucheck.cases import every_kind_of_layer
from kvrelay.gpucheck.invariance import Ways
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, CacheLayout, KvGroup
from kvrelay.graph.graph import Graph
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import CudaDevice, Device
from kvrelay.kernels.cuda.probe import UNWRITTEN_BYTE, RandomWeights, random_input

_SLOTS = 6
_PLAIN = Sampling(2, logprobs=2)
# They leave one by one, so steps of 5, 4, 3, 2 and 1 tokens use graphs of 6, 4, 4, 2 and 1.
_REQUESTS = (
    Request("a", (5,), replace(_PLAIN, presence_penalty=1.0, prompt_logprobs=1)),
    Request("b", (7, 8), replace(_PLAIN, max_tokens=3)),
    Request("c", (9, 9, 4), replace(_PLAIN, max_tokens=4, prompt_logprobs=1)),
    Request("d", (1,), replace(_PLAIN, max_tokens=5, temperature=1.0, top_p=0.9, seed=4)),
    Request("e", tuple(range(13)), replace(_PLAIN, max_tokens=7, logit_bias=((3, 1.0),))),
)


def check_graphs(device: Device, *, small: bool) -> str:
    """Overlapped steps that replay graphs must give the bits of serial steps that do not."""
    program = _program(every_kind_of_layer(), device, max_tokens=64)
    eager = device_runner(TritonBackend(program, device, _SLOTS))
    eager.max_steps_in_flight = 1
    expected, _ = generate(eager, new_scheduler(eager, program, max_sequences=_SLOTS), _REQUESTS)

    backend = TritonBackend(program, device, _SLOTS)
    captured = device_runner(backend)
    if not small:
        backend.warm_up()
    backend.capture_cuda_graphs()
    for pages in backend.pages:
        pages.fill_(UNWRITTEN_BYTE)
    scheduler = new_scheduler(captured, program, max_sequences=_SLOTS)
    with _waiting_forbidden(device):
        got, batches = generate(captured, scheduler, _REQUESTS)
    if got != expected:
        raise StartError("Steps that replay CUDA graphs differ from eager ones.")

    writes = [write for batch in batches for write in batch.arrays().table_write_records()]
    for group, pages in enumerate(backend.pages):
        given = {write.page for write in writes if write.group == group}
        written = set((pages != UNWRITTEN_BYTE).any(1).nonzero().flatten().tolist())
        if written != given | {0}:
            raise StartError("A step's padding must write to the null page, and only there.")
    return f"{len(batches)} overlapped steps in graphs gave the bits of serial, eager ones"


def check_exactness(device: Device, *, small: bool) -> Iterator[str]:
    """A reply must have the same bits, however a worker comes to compute it."""
    prompt_tokens, reply_tokens = (70, 8) if small else (1500, 200)
    models = {"attention": _attention_model()}
    if not small:
        models["every kind of layer"] = every_kind_of_layer()
    for name, logits in models.items():
        program = _program(logits, device, max_tokens=prompt_tokens + reply_tokens + 40)
        backend = TritonBackend(program, device, _SLOTS)
        backend.capture_cuda_graphs()
        ways = Ways(backend, program, prompt_tokens, reply_tokens)
        replies = dict(ways.others())
        if differing := [way for way, reply in replies.items() if reply != ways.alone]:
            raise StartError(f"With {name}, a reply's bits differ {'; '.join(differing)}.")
        yield f"{name}: the same bits alone; {'; '.join(replies)}"


def _program(logits: ops.Node, device: Device, max_tokens: int) -> Program:
    graph = Graph(logits)
    layout = CacheLayout.of(graph)
    kv_pages = _SLOTS * (max_tokens // PAGE_TOKENS + 1)
    settings = Settings(
        dtype=device.dtype_name,
        kv_dtype=device.dtype_name,
        pages=tuple(
            kv_pages if isinstance(each, KvGroup) else 3 * _SLOTS for each in layout.groups
        ),
        max_positions=max_tokens,
        max_tokens=max_tokens,
        threads=1,
    )
    return Program(graph, layout, RandomWeights(), settings)


def _attention_model() -> ops.Node:
    """Returns the logits of a model that can verify draft tokens, since it has no state."""
    heads = 2
    head_dim = 32
    qkv = random_input("qkv", (heads + 2) * head_dim)
    attended = ops.SampledRows(ops.Attention(qkv, heads, 1, head_dim, rope=None))
    return ops.Linear(attended, (ops.Projection(ops.Weight("head", (150, heads * head_dim))),))


@contextmanager
def _waiting_forbidden(device: Device) -> Iterator[None]:
    """Makes torch raise an error if a step waits for the GPU."""
    if not isinstance(device, CudaDevice):
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
