"""Sparse attention under the interpreter: its picks, what it reads, and its self-check.

test_attention_bits.py shows that its bits do not depend on the schedule.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS
from support.interpreter import interpreted

pytestmark = pytest.mark.triton

TOP_K = 37
DIM = 16
NAN_BYTE = 0xFF


def indexer_node():
    from kvrelay.kernels.cuda.probe import random_input

    return ops.Indexer(
        x=random_input("index queries", DIM),
        key=random_input("index key", DIM),
        head_weights=random_input("head weights", 1),
        heads=1,
        head_dim=DIM,
        rope=ops.Rope((0.3,)),
        key_norm=ops.LayerNorm(ops.Weight("norm_weight", (DIM,)), ops.Weight("bias", (DIM,)), 1e-5),
        top_k=TOP_K,
    )


def backend_of(node, length, dtype="float32"):
    """Returns a back end with room for one sequence, and that sequence's last token as a reply."""
    from kvrelay.kernels.cuda.backend import DummySegment, TritonBackend
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.probe import Probe

    program = Probe(node).program(dtype)
    groups = len(program.layout.groups)
    pages = length // PAGE_TOKENS + 1
    settings = replace(program.settings, pages=(pages,) * groups, max_positions=length)
    backend = TritonBackend(replace(program, settings=settings), Device(dtype), max_sequences=1)
    return backend, DummySegment(length - 1, [7], [range(1, pages + 1)] * groups, 1, True)


def problems_with_picks(positions):
    from kvrelay.gpucheck.picks import pick_problems
    from kvrelay.kernels.cuda.device import Device

    return pick_problems(Device("float32"), TOP_K, positions)


@pytest.mark.parametrize("positions", [1, TOP_K, TOP_K + 1, 128, 129, 700])
def test_the_picks_are_those_of_a_stable_sort(positions):
    assert not interpreted(problems_with_picks, positions)


def picks_of_both_back_ends():
    """Half of a row's scores are 0, from the ReLU, and its one head's weight has either sign."""
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.probe import Probe, probe_backend, random_steps
    from kvrelay.kernels.reference.backend import ReferenceBackend

    program = Probe(indexer_node()).program("float32")
    steps = list(random_steps(program.layout, seed=0))
    positions = np.concatenate(
        [segment.start + np.arange(len(segment.tokens)) for step in steps for segment in step]
    )
    backends = (probe_backend(program, Device("float32")), ReferenceBackend(program))
    return [
        np.concatenate([backend.forward(step) for step in steps])[positions >= TOP_K]
        for backend in backends
    ]


def test_ties_at_zero_are_decided_as_the_reference_decides_them():
    got, expected = interpreted(picks_of_both_back_ends)
    np.testing.assert_array_equal(got, np.sort(expected, axis=1))


def picks_over_broken_keys(is_reply):
    backend, segment = backend_of(indexer_node(), length=300)
    keys = backend.pages[0].view(torch.float32).view(-1, DIM)
    keys.normal_(generator=torch.Generator().manual_seed(0))
    keys[::2] = torch.nan
    keys[::3] = torch.inf
    keys[::5].view(torch.uint8).fill_(NAN_BYTE)
    [picks] = backend.launch([replace(segment, is_reply=is_reply)]).tolist()
    return picks


@pytest.mark.parametrize("is_reply", [False, True])
def test_scores_that_are_no_numbers_still_pick_different_earlier_positions(is_reply):
    picks = interpreted(picks_over_broken_keys, is_reply)
    assert len(set(picks) & set(range(300))) == TOP_K


def result_and_expected_with_only_the_picks_cached(is_reply):
    from kvrelay.gpucheck.cases import CASES

    length = 3000
    indexer = indexer_node()
    node = replace(CASES["latent attention"].node, selection=indexer)
    backend, segment = backend_of(node, length)
    segment = replace(segment, is_reply=is_reply)
    index_keys, latents = (pages.view(torch.float32) for pages in backend.pages)
    generator = torch.Generator().manual_seed(0)
    index_keys.normal_(generator=generator)
    latents.normal_(generator=generator)
    expected = backend.forward([segment])

    indexer_backend, indexer_segment = backend_of(indexer, length)
    indexer_backend.pages[0].copy_(backend.pages[0])
    [picks] = indexer_backend.launch([indexer_segment])
    slots = latents[1:].view(-1, latents.shape[1] // PAGE_TOKENS)
    slots[~torch.isin(torch.arange(len(slots)), picks)] = torch.nan
    return backend.forward([segment]), expected


@pytest.mark.parametrize("is_reply", [False, True])
def test_attention_reads_no_latent_that_was_not_picked(is_reply):
    got, expected = interpreted(result_and_expected_with_only_the_picks_cached, is_reply)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(got, expected)


def tried_prompt_tokens(top_k):
    from kvrelay.gpucheck.cases import CASES
    from kvrelay.gpucheck.layers import SMALL
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.lone_layer import LoneLayer

    probe = CASES["sparse attention"]
    node = replace(probe.node, selection=replace(probe.node.selection, top_k=top_k))
    return LoneLayer(replace(probe, node=node), Device("float16"), SMALL).sizes.prompt_tokens


def test_the_trial_of_exactness_goes_well_beyond_top_k():
    assert interpreted(tried_prompt_tokens, 2048) > 2 * 2048


def kernels_of_warm_up():
    from kvrelay.kernels.cuda.backend import TritonBackend
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.probe import Probe

    class Idle(Device):
        def launch(self, kernel, grid, **arguments):
            launched.add(kernel.__name__)

    launched = set()
    program = Probe(indexer_node()).program("float16")
    settings = replace(program.settings, max_tokens=TOP_K)
    TritonBackend(replace(program, settings=settings), Idle("float16"), max_sequences=4).warm_up()
    return launched


def test_the_warm_up_launches_the_kernel_of_long_prompts_though_no_step_is_that_long():
    assert {"score_prompts", "score_replies", "_pick_best"} < interpreted(kernels_of_warm_up)


def check_with_a_wrong_argument(kernel_name, argument, change):
    from kvrelay.gpucheck.cases import CASES
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.selfcheck import check_kernels

    class Faulty(Device):
        def launch(self, kernel, grid, **arguments):
            if kernel.__name__ == kernel_name:
                arguments[argument] += change
            super().launch(kernel, grid, **arguments)

    node = CASES["sparse attention"].node
    node = replace(node, selection=replace(node.selection, top_k=2048))
    check_kernels(
        replace(CASES["sparse attention"], node=node).program("float16"), Faulty("float16")
    )


@pytest.mark.parametrize(
    "fault", [("score_replies", "DIM", -1), ("_attend_decodes", "scale", 0.05)], ids=str
)
def test_the_self_check_refuses_wrong_scores_and_wrong_attention(fault):
    with pytest.raises(StartError, match="kernels for LatentAttention in float16 are off"):
        interpreted(check_with_a_wrong_argument, *fault)
