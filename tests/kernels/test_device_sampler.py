"""The GPU's sampler under Triton's interpreter, against the host's sampler."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvrelay.engine.request import Sampling
from kvrelay.engine.sampling.device import DeviceSampler, LogitRows
from kvrelay.engine.sampling.metadata import SamplingMetadata
from kvrelay.engine.sampling.sampler import sample, uniform
from kvrelay.errors import StartError
from kvrelay.gpucheck.sampler import Comparison, check_sampler, pack_mask
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.sampling.sizes import sampler_bytes
from support.cubins import SHARED_KIB, CompilingDevice
from support.interpreter import interpreted

pytestmark = pytest.mark.triton

PROMPT = (1, 2, 3)
RANDOM = Sampling(max_tokens=9, temperature=1.0)


def under_interpreter(test):
    """Runs a test's body in the process that interprets kernels."""

    @functools.wraps(test)
    def run(**arguments):
        interpreted(_run_body, test.__name__, arguments)

    return run


def _run_body(name, arguments):
    globals()[name].__wrapped__(**arguments)


class Batch:
    """A sampler whose slot i holds the i-th of some requests, each just after PROMPT."""

    def __init__(self, vocab_size, samplings, device=None):
        self.device = device or Device("float32")
        self.last_sampled = self.device.zeros(len(samplings), dtype=torch.int32)
        self.num_rejected = self.device.zeros(len(samplings), dtype=torch.int32)
        self.sampler = DeviceSampler(self.device, vocab_size, self.last_sampled, self.num_rejected)
        for slot, sampling in enumerate(samplings):
            self.sampler.admit(slot, sampling, len(PROMPT), PROMPT)

    def launch(self, logits, masks=None):
        """Samples one row for each slot."""
        slots = np.arange(len(logits), dtype=np.int32)
        rows = LogitRows(slots, np.zeros_like(slots), np.full_like(slots, -1))
        positions = self.device.upload(np.full_like(slots, len(PROMPT) - 1))
        packed = {row: pack_mask(allowed) for row, allowed in (masks or {}).items()}
        return self.sampler.launch(torch.as_tensor(logits), positions, rows, packed)


def host_token(logits, sampling, allowed=None):
    return sample(logits, SamplingMetadata(sampling, len(PROMPT), len(PROMPT), PROMPT), allowed)


def normal_logits(rows, vocab_size, deviation):
    return np.random.default_rng(0).normal(0, deviation, (rows, vocab_size)).astype(np.float32)


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "steps"),
    [(301, "float32", 6), (301, "bfloat16", 6), (19, "float16", 4), (9001, "bfloat16", 2)],
)
@under_interpreter
def test_steps_of_random_requests_get_the_hosts_tokens(vocab_size, dtype, steps):
    dtype = getattr(torch, dtype)
    seed = vocab_size + dtype.itemsize
    Comparison(Device("float32"), vocab_size, dtype, slots=6, seed=seed).run(steps)


@under_interpreter
def test_the_check_passes_and_notices_a_wrong_random_number():
    assert "got the host's tokens" in check_sampler(Device("bfloat16"), small=True)

    class OffByOne(Device):
        def launch(self, kernel, grid, **arguments):
            if "ids" in arguments and "positions" in arguments:
                arguments["positions"] = arguments["positions"] + 1
            super().launch(kernel, grid, **arguments)

    with pytest.raises(StartError, match="differs from the host's"):
        check_sampler(OffByOne("bfloat16"), small=True)


@under_interpreter
def test_cutoffs_in_a_flat_row_that_spans_several_tiles():
    samplings = [
        replace(RANDOM, top_p=0.9, logprobs=300),
        replace(RANDOM, top_k=1000, seed=1),
        replace(RANDOM, top_k=3000, top_p=0.5, min_p=0.1, seed=2),
    ]
    logits = normal_logits(len(samplings), 9001, deviation=0.5)
    tokens = Batch(9001, samplings).launch(logits)
    expected = list(map(host_token, logits, samplings))
    assert tokens.ids().tolist() == [token.id for token in expected]
    assert list(dict(tokens.with_logprobs()[0].top)) == list(dict(expected[0].top))


@under_interpreter
def test_drafts_count_for_penalties_and_only_accepted_tokens_are_remembered():
    batch = Batch(100, [Sampling(max_tokens=9, frequency_penalty=2.0)])
    logits = torch.full((4, 100), -50.0)
    logits[:, [70, 10, 90]] = torch.tensor([3.0, 2.0, 0.5])

    def step(position, next_tokens):
        depths = np.arange(len(next_tokens), dtype=np.int32)
        rows = LogitRows(np.zeros_like(depths), depths, np.array(next_tokens, np.int32))
        positions = torch.from_numpy(position + depths)
        return batch.sampler.launch(logits[: len(depths)], positions, rows, {}).ids().tolist()

    # The second draft is wrong, so the reply is 70 and 10.
    assert step(2, [70, 70, 10, -1]) == [70, 10, 10, 90]
    assert (batch.last_sampled.item(), batch.num_rejected.item()) == (10, 2)
    assert step(4, [70, 90, -1]) == [70, 90, 10]
    assert (batch.last_sampled.item(), batch.num_rejected.item()) == (10, 0)


@under_interpreter
def test_a_finished_grammar_outranks_min_tokens_only_if_no_group_has_another_token():
    sampling = Sampling(9, min_tokens=5, stop_token_ids=frozenset([5, 130]), logit_bias=((5, 9.0),))
    logits = np.zeros((4, 200), np.float32)
    logits[:, 130] = 3
    logits[:, 199] = -30
    allowed = [[5, 130], [5, 130, 199], [5, 6, 130], []]
    masks = {row: np.isin(np.arange(200), tokens) for row, tokens in enumerate(allowed)}
    assert Batch(200, [sampling] * 4).launch(logits, masks).ids().tolist() == [130, 199, 6, -1]


@under_interpreter
def test_a_row_that_is_not_finite_has_no_token_even_if_its_mask_hides_that():
    logits = np.zeros((4, 200), np.float32)
    logits[0, 199] = np.nan
    logits[1, 70] = np.inf
    logits[2] = -np.inf
    masks = dict.fromkeys(range(4), np.arange(200) == 7)
    batch = Batch(200, [replace(RANDOM, top_p=0.5, logprobs=2)] * 4)
    tokens = batch.launch(logits, masks)
    assert tokens.ids().tolist() == [-1, -1, -1, 7]
    assert list(tokens.with_logprobs()) == [3]
    assert batch.last_sampled.tolist() == [0, 0, 0, 7]


def seed_for(bits, position):
    """Returns the seed whose random bits at this position are the given ones."""

    def unshift(value, shift):
        return value ^ (value >> shift) ^ (value >> 2 * shift)

    def unmix(value):
        value = unshift(value, 31) * pow(0x94D049BB133111EB, -1, 2**64) % 2**64
        value = unshift(value, 27) * pow(0xBF58476D1CE4E5B9, -1, 2**64) % 2**64
        return (unshift(value, 30) - 0x9E3779B97F4A7C15) % 2**64

    return unmix((unmix(bits) - position) % 2**64)


@pytest.mark.parametrize("options", [{}, {"top_k": 50}, {"top_p": 0.9}])
@under_interpreter
def test_the_lowest_and_the_highest_random_number_pick_tokens_that_have_weight(options):
    seeds = [seed_for(bits, len(PROMPT)) for bits in (0, *[2**64 - 1] * 5)]
    assert [uniform(seed, len(PROMPT)) for seed in seeds[:2]] == [0, 1 - 2**-52]
    logits = normal_logits(len(seeds), 500, deviation=1)
    logits[:, :150] = -np.inf
    logits[:, 300:] = -1e4
    logits[:, [150, 299]] = 2
    samplings = [replace(RANDOM, seed=seed, **options) for seed in seeds]
    assert Batch(500, samplings).launch(logits).ids().tolist() == [150, *[299] * 5]


@under_interpreter
def test_ties_stay_at_a_cutoff_and_list_their_lowest_ids_first():
    logits = np.full((12, 200), -np.inf, np.float32)
    logits[:, [190, 100, 3, 70]] = [0.5, 0.0, -0.0, 0.0]
    options = [{"top_k": 2}, {"top_p": 0.4}]
    samplings = [replace(RANDOM, seed=seed, logprobs=6, **options[seed % 2]) for seed in range(12)]
    tokens = Batch(200, samplings).launch(logits)
    assert tokens.ids().tolist() == [token.id for token in map(host_token, logits, samplings)]
    assert set(tokens.ids()) == {3, 70, 100, 190}
    for token in tokens.with_logprobs().values():
        assert list(dict(token.top)) == [190, 3, 70, 100, 0, 1]
        assert token.rank == (1 if token.id == 190 else 2)


@under_interpreter
def test_top_k_does_not_bring_back_a_token_that_is_just_under_min_p():
    logits = torch.full((1, 100), -9.0, dtype=torch.bfloat16)
    logits[0, [10, 20]] = torch.tensor([20.0, 19.25], dtype=torch.bfloat16)
    # The cut-off is 19.31, which lies between 19.25 and the next bfloat16.
    highest = seed_for(2**64 - 1, len(PROMPT))
    sampling = replace(RANDOM, min_p=0.5, top_k=5, seed=highest)
    assert Batch(100, [sampling]).launch(logits).ids().tolist() == [10]


@under_interpreter
def test_a_row_has_the_same_bits_alone_and_in_a_batch():
    samplings = [
        Sampling(max_tokens=9, logprobs=1),
        replace(RANDOM, top_p=0.9, logprobs=5, seed=1),
        replace(RANDOM, top_k=40, repetition_penalty=1.3, logprobs=0, seed=2),
    ]
    logits = torch.from_numpy(normal_logits(3, 2500, deviation=2)).bfloat16()
    together = Batch(2500, samplings).launch(logits).with_logprobs()
    for row, sampling in enumerate(samplings):
        alone = Batch(2500, [sampling]).launch(logits[row : row + 1]).with_logprobs()
        assert alone == {0: together[row]}


@under_interpreter
def test_a_slot_forgets_its_last_sequence_whose_tokens_can_still_be_read():
    logits = np.zeros((1, 100), np.float32)
    logits[0, 40] = 1
    batch = Batch(100, [Sampling(9, logit_bias=((9, 5.0),), presence_penalty=2.0, logprobs=2)])
    first = batch.launch(logits)
    batch.sampler.admit(0, Sampling(9, logit_bias=((8, 0.5),), presence_penalty=-2.0), 3, PROMPT)
    second = batch.launch(logits)
    assert (second.ids().tolist(), second.with_logprobs()) == ([40], {})
    assert first.with_logprobs()[0].id == 9
    assert list(dict(first.with_logprobs()[0].top)) == [40, 0]


class CountingDevice(Device):
    """Launches nothing, and counts what is asked of it."""

    def __init__(self):
        super().__init__("float32")
        self.calls = []
        self.allocated_bytes = 0

    def launch(self, kernel, grid, **arguments):
        self.calls.append("launch")

    def upload(self, values):
        self.calls.append("upload")
        return super().upload(values)

    def empty(self, *shape, dtype=None):
        tensor = super().empty(*shape, dtype=dtype)
        self.allocated_bytes += tensor.nbytes
        return tensor


def test_a_plain_request_is_admitted_for_free_and_a_step_takes_three_launches():
    device = CountingDevice()
    batch = Batch(100, [replace(RANDOM, top_p=0.9, stop_token_ids=frozenset([1]))] * 64, device)
    assert device.calls == []
    batch.launch(torch.zeros(64, 100))
    assert device.calls == ["upload"] * 2 + ["launch"] * 3  # The first upload is the positions.


def test_the_planned_memory_covers_the_costliest_step():
    device = CountingDevice()
    batch = Batch(50_257, [replace(RANDOM, presence_penalty=1.0, logprobs=20)] * 8, device)
    batch.launch(torch.zeros(8, 50_257))
    planned = sampler_bytes(50_257, slots=8, rows=8)
    assert 0.95 * planned < device.allocated_bytes <= planned


def test_logits_and_masks_of_another_size_are_refused():
    batch = Batch(100, [RANDOM], CountingDevice())
    with pytest.raises(ValueError, match="shape"):
        batch.launch(torch.zeros(1, 101))
    with pytest.raises(ValueError, match="shape"):
        batch.launch(torch.zeros(1, 100), {0: np.ones(64, np.bool_)})


class DeviceWithoutDownloads(CompilingDevice):
    def download(self, values):
        return values


@pytest.mark.parametrize(
    ("arch", "vocab_size", "dtype"),
    [(80, 50_257, "float32"), (90, 151_936, "bfloat16"), (100, 262_144, "float16")],
)
def test_warming_up_compiles_every_kernel_and_none_spills(arch, vocab_size, dtype):
    device = DeviceWithoutDownloads(dtype, arch)
    batch = Batch(vocab_size, [RANDOM] * 17, device)
    batch.sampler.warm_up()
    cubins = device.cubins()
    assert len(cubins) == 6
    for cubin in cubins:
        assert cubin.spilled_bytes == 0, cubin.name
        assert cubin.shared_bytes <= min(SHARED_KIB.values()) << 10, cubin.name

    # Triton would specialize on these sizes, and on the positions' alignment.
    batch.sampler.admit(1, replace(RANDOM, repetition_penalty=1.1, logprobs=7), 16, range(32))
    batch.launch(device.empty(16, vocab_size), {3: np.ones(vocab_size, np.bool_)})
    first = np.zeros(1, np.int32)
    positions = device.empty(2, dtype=torch.int32)[1:]
    batch.sampler.launch(
        device.empty(1, vocab_size), positions, LogitRows(first, first, first - 1), {}
    )
    assert len(device.compiled) == len(cubins)
