"""Whole models on the Triton back end, interpreted, through the scheduler and the runner."""

from dataclasses import replace

import pytest

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.spec_decode.ngram import NgramConfig, NgramProposer
from kvrelay.engine.stepping import generate, new_scheduler
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import StateGroup
from kvrelay.kernels.choice import INTERPRETER, REFERENCE
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from kvrelay.services.worker.devices import open_runner
from support.forward import program_for
from support.interpreter import interpreted
from support.stepping import assert_same_tokens

pytestmark = [pytest.mark.triton, pytest.mark.slow]

_ONE = {"num_hidden_layers": 1}
_TWO = {"num_hidden_layers": 2}
_HYBRID = _TWO | {"layer_types": ["linear_attention", "full_attention"]}
_WINDOW_THEN_FULL = ["sliding_attention", "full_attention"]
_ALTERNATING = _TWO | {"layer_types": _WINDOW_THEN_FULL, "sliding_window": 5}
# The fewest layers that have each kind, and windows and chunks that a short prompt outgrows.
MODELS = {
    "llama-biased-tied": _ONE,
    "mistral-window": _ONE | {"sliding_window": 5},
    "qwen2-some-windows": _TWO | {"sliding_window": 5},
    "qwen3-moe": _TWO,
    "qwen3-next": _HYBRID,
    "deepseek-v2": _TWO,
    "deepseek-v3": _TWO,
    "glm4-moe": _TWO,
    "llama4-scout": _TWO | {"no_rope_layers": [1, 0], "attention_chunk_size": 7, "floor_scale": 5},
    "qwen3.5": _HYBRID,
    "qwen3.5-moe": _HYBRID,
    "gpt-oss": _ALTERNATING,
    "gemma3": _ALTERNATING,
    "gemma4-unified": _ALTERNATING,
    "gemma4-moe": _ALTERNATING,
    "gemma4-small": _ALTERNATING | {"num_hidden_layers": 4, "layer_types": _WINDOW_THEN_FULL * 2},
    "deepseek-v3.2": _ONE | {"index_topk": 12},
    "glm5": _TWO | {"index_topk": 12, "indexer_types": ["full", "shared"]},
    "glm4.7-flash": _TWO,
    "minimax-m2": _ONE,
    "mixtral": _ONE,
    "ministral3": _ONE,
    "phi3": _ONE | {"sliding_window": 5},
    "phi4-mini": _ONE,
}
# The test of exactness is costly. test_attention_bits.py has the attention that these lack.
EXACT_MODELS = [
    "llama-biased-tied",
    "mistral-window",
    "qwen2-some-windows",
    "qwen3-moe",
    "qwen3-next",
    "deepseek-v2",
    "deepseek-v3",
    "glm4-moe",
    "llama4-scout",
    "glm5",
]
REQUESTS = [
    Request("long", tuple(range(40, 58)), Sampling(2, logprobs=0)),
    Request("short", (7,), Sampling(2, logprobs=0, temperature=0.8, seed=3)),
]


def tiny_model(folder, name):
    from support.tiny import save_model  # not at the top: the other process needs no transformers

    return save_model(folder, name, **MODELS[name])


def small_program(folder, **options):
    program = program_for(describe_model(folder), "float32", threads=1, **options)
    return replace(program, settings=replace(program.settings, max_tokens=80))


def tokens_of(kernels, folder, requests, options={}, ngram=None):  # noqa: B006
    program = small_program(folder, **options)
    proposer = NgramProposer(ngram) if ngram else None
    runner = open_runner(kernels, program, EngineOptions(max_num_seqs=4), proposer=proposer)
    scheduler = new_scheduler(runner, program, max_sequences=4)
    replies, _ = generate(runner, scheduler, requests)
    return replies, (scheduler.accepted_tokens, scheduler.drafted_tokens)


@pytest.mark.parametrize("name", MODELS)
def test_a_family_generates_the_references_tokens(tmp_path, name):
    folder = tiny_model(tmp_path, name)
    got, _ = interpreted(tokens_of, INTERPRETER, folder, REQUESTS)
    assert_same_tokens(got, interpreted(tokens_of, REFERENCE, folder, REQUESTS)[0])


def replies_by_way(folder):
    from kvrelay.gpucheck.invariance import Ways

    program = small_program(folder)
    backend = open_runner(INTERPRETER, program, EngineOptions(max_num_seqs=3)).backend
    has_state = any(isinstance(group, StateGroup) for group in program.layout.groups)
    # The prompt outgrows a chunk of the recurrent layers, or else a page.
    ways = Ways(backend, program, prompt_tokens=67 if has_state else 19, reply_tokens=7)
    return ways.alone, dict(ways.others())


@pytest.mark.parametrize("name", EXACT_MODELS)
def test_a_familys_bits_are_the_same_however_a_reply_is_computed(tmp_path, name):
    alone, replies = interpreted(replies_by_way, tiny_model(tmp_path, name))
    assert len(replies) == (4 if name == "qwen3-next" else 5)
    assert replies == dict.fromkeys(replies, alone)


def test_weights_quantized_while_loading_and_fp8_kv(tmp_path):
    folder = tiny_model(tmp_path, "llama-biased-tied")
    options = {"quantization": "bitsandbytes", "kv_dtype": "fp8"}
    got, _ = interpreted(tokens_of, INTERPRETER, folder, REQUESTS, options)
    assert_same_tokens(got, interpreted(tokens_of, REFERENCE, folder, REQUESTS, options)[0])


def test_accepted_and_rejected_draft_tokens_change_no_token(tmp_path):
    folder = tiny_model(tmp_path, "llama-biased-tied")
    two_tokens = Sampling(12, logprobs=0, temperature=30, logit_bias=((5, 900.0), (6, 900.0)))
    requests = [Request("r", (5, 6, 5, 5, 6, 6, 5), replace(two_tokens, frequency_penalty=2.0))]
    got, (accepted, drafted) = interpreted(
        tokens_of, INTERPRETER, folder, requests, {}, NgramConfig(3, 2, 1)
    )
    assert_same_tokens(got, interpreted(tokens_of, REFERENCE, folder, requests)[0])
    assert 0 < accepted < drafted


def logits_of_rank(kernels, folder):
    """Of rank 1 of 2, beside a rank whose rows are half of its own."""
    import torch

    from support.forward import logits_at

    class Ranks:
        size = 2

        def stack(self, values):
            return torch.stack([values / 2, values])

        def all_reduce(self, rows):
            rows *= 1.5

        def all_gather(self, rows, widths):
            return torch.cat([rows.new_full((len(rows), widths[0]), 0.5), rows], 1)

    program = program_for(describe_model(folder).on_rank(Shard(1, 2, True)), "float32", threads=1)
    options = EngineOptions(max_num_seqs=1)
    backend = open_runner(kernels, replace(program, ranks=Ranks()), options, None).backend
    backend.groups = program.layout.groups
    return logits_at(backend, [[3, 299, 200]], [[3]])[0, 3]


@pytest.mark.parametrize("name", ["glm4-moe", "minimax-m2", "gemma4-moe", "gpt-oss"])
def test_a_rank_computes_its_share_and_calls_the_collectives(tmp_path, name):
    folder = tiny_model(tmp_path, name)
    got, expected = (interpreted(logits_of_rank, k, folder) for k in (INTERPRETER, REFERENCE))
    assert got == pytest.approx(expected, abs=1e-4)


def start_with_a_wrong_kernel(folder):
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.selfcheck import check_kernels

    class Faulty(Device):
        def launch(self, kernel, grid, **settings):
            wrong = {"WINDOW": settings["WINDOW"] + 1} if settings.get("WINDOW") else {}
            super().launch(kernel, grid, **settings | wrong)

    check_kernels(program_for(describe_model(folder), "float16", threads=1), Faulty("float16"))


def test_the_self_check_refuses_a_window_that_is_one_key_off(tmp_path):
    with pytest.raises(StartError, match="kernels for Attention in float16 are off"):
        interpreted(start_with_a_wrong_kernel, tiny_model(tmp_path, "mistral-window"))
