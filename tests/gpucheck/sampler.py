"""Sampling on the device against sampling on the host."""

import random

import numpy as np
import torch

from kvrelay.engine.batch import SamplingMetadata
from kvrelay.engine.request import Sampling
from kvrelay.engine.sampling.device_sampler import DeviceSampler
from kvrelay.engine.sampling.rows import PromptRow
from kvrelay.engine.sampling.sampler import sample, with_logprobs
from kvrelay.kernels.cuda.opening import open_device

OPTIONS = {
    "temperature": [0.3, 1.0, 2.0],
    "top_k": [1, 7, 10**9],
    "top_p": [1e-6, 0.5, 0.97],
    "min_p": [0.05, 1.0],
    "presence_penalty": [-1.0, 2.0],
    "frequency_penalty": [0.7],
    "repetition_penalty": [0.5, 1.8],
    "logit_bias": [((3, 9.0), (5, -100.0))],
    "min_tokens": [50],
    "logprobs": [0, 1, 20],
}


class GivenMasks:
    """Has a mask for some rows. A row's random seed tells it from the others."""

    def __init__(self):
        self.by_seed = {}

    def allowed(self, metadata):
        return self.by_seed.get(metadata.sampling.seed)


def random_row(rng, logits, names, masks):
    """The likeliest tokens are the ones that are penalized and banned, so that it shows."""
    best = np.argsort(-logits)[:8].tolist()
    if "prompt" in names and rng.random() < 0.2:
        return PromptRow(token=rng.choice([best[2], 0]), num_top_logprobs=rng.choice([0, 3]))
    fields = {n: rng.choice(OPTIONS[n]) for n in names if n in OPTIONS and rng.random() < 0.6}
    sampling = Sampling(99, stop_token_ids=frozenset(best[:2]), seed=rng.getrandbits(64), **fields)
    history = tuple(rng.choices(best, k=rng.randint(4, 12)))
    if "masked" in names and rng.random() < 0.5:
        allowed_ids = rng.choice([best[1::2], best[:1], []])
        masks.by_seed[sampling.seed] = np.isin(np.arange(len(logits)), allowed_ids)
    return SamplingMetadata(sampling, prompt_length=4, position=len(history), history=history)


def random_step(rng, width, dtype, masks):
    """Often with coarse logits, so that there are ties, or with a row that is not numbers."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    logits = torch.randn(rng.choice([1, 16]), width, generator=generator) * 3
    logits = (logits * 8).round() / 8 if rng.random() < 0.5 else logits
    names = [name for name in [*OPTIONS, "prompt", "masked"] if rng.random() < 0.5]
    rows = [random_row(rng, row, names, masks) for row in logits.numpy()]
    logits[rng.randrange(len(rows)), 9] = rng.choice([0, 0, torch.nan, torch.inf, -torch.inf])
    return logits.to(dtype), rows


def check_sampler(gpu):
    device = open_device("float16", gpu)
    rng = random.Random(0)
    compared = 0
    for step in range(120):
        width = 128_256 if gpu is not None and step % 10 == 0 else 301
        masks = GivenMasks()
        logits, rows = random_step(rng, width, (torch.float32, torch.bfloat16)[step % 2], masks)
        sampled = DeviceSampler(device, masks).launch(logits.to(device.torch_device), rows)
        device.synchronize()
        ids = sampled.ids_on_device()
        assert 0 <= ids.min() <= ids.max() < width
        for index, (row, values) in enumerate(zip(rows, logits.float().numpy(), strict=True)):
            got = sampled.token(index)
            if isinstance(row, PromptRow):
                expected = with_logprobs(values, row.token, row.num_top_logprobs)
            else:
                expected = sample(values, row, masks.allowed(row))
            assert (got is None) == (expected is None), row
            if expected:
                assert got.id == expected.id, row
                # Far down a large vocabulary, rounding makes neighbours equal.
                assert abs(got.rank - expected.rank) <= expected.rank // 1000, row
                flat = [[t.logprob, *(x for pair in t.top for x in pair)] for t in (got, expected)]
                np.testing.assert_allclose(*flat, atol=1e-4)
            compared += 1
    print(f"{compared} rows got the host's tokens")
