"""The published models at their real sizes."""

import numpy as np
import pytest

from kvrelay.kernels.choice import REFERENCE
from kvrelay.models.registry import describe_model
from support.forward import NATIVE_HERE, logits_at, open_model
from support.shapes import save_shape
from support.tiny import random_ids

BILLIONS_OF_PARAMETERS = {
    "qwen3-0.6b": 0.60,
    "llama-3.1-8b": 8.03,
    "deepseek-v2-lite": 15.71,
    "qwen3-next-80b-awq": 79.67,
    "llama-4-scout": 107.77,
    "glm-4.7-fp8": 352.80,
    "llama-4-maverick-fp8": 400.71,
    "kimi-k2-thinking-int4": 1026.41,
    "phi-3-mini-4k": 3.82,
    "ministral-3-8b": 8.49,
    "gemma-4-26b-a4b": 25.23,
    "qwen3.5-27b": 26.90,
    "gemma-3-27b": 27.01,
    "glm-4.7-flash": 29.94,
    "gemma-4-31b-nvfp4": 30.70,
    "qwen3.5-35b-a3b": 34.66,
    "mixtral-8x7b": 46.70,
    "gpt-oss-120b": 116.83,
    "minimax-m2.7": 228.69,
    "deepseek-v3.2": 671.88,
    "glm-5.2-fp8": 743.38,
}
# Changes to a config that leave fewer layers, experts and tokens, and keep every width.
_FEW_EXPERTS = {"first_k_dense_replace": 0, "n_routed_experts": 3, "num_experts_per_tok": 2}
_TWO_KINDS_OF_LAYER = {"num_hidden_layers": 2}
SHRUNK = {
    "deepseek-v2-lite": _FEW_EXPERTS | {"n_routed_experts": 8, "num_experts_per_tok": 6},
    "kimi-k2-thinking-int4": _FEW_EXPERTS,
    "glm-4.7-fp8": _FEW_EXPERTS,
    "qwen3-next-80b-awq": {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 16},
    "llama-4-scout": {"num_local_experts": 2, "attention_chunk_size": 32},
    "qwen3.5-27b": _TWO_KINDS_OF_LAYER | {"full_attention_interval": 2},
    "qwen3.5-35b-a3b": _TWO_KINDS_OF_LAYER | {"full_attention_interval": 2, "num_experts": 16},
    "gpt-oss-120b": _TWO_KINDS_OF_LAYER | {"num_local_experts": 5, "sliding_window": 24},
    "gemma-3-27b": {"sliding_window": 24},
    "gemma-4-26b-a4b": _TWO_KINDS_OF_LAYER | {"num_experts": 12, "sliding_window": 24},
    "gemma-4-31b-nvfp4": {},
    "deepseek-v3.2": _FEW_EXPERTS | {"n_group": 1, "topk_group": 1, "index_topk": 24},
    "glm-5.2-fp8": _FEW_EXPERTS | {"index_topk": 24},
    "glm-4.7-flash": _FEW_EXPERTS,
    "minimax-m2.7": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "mixtral-8x7b": {"num_local_experts": 2, "num_experts_per_tok": 1},
    "ministral-3-8b": {},
    "phi-3-mini-4k": {"sliding_window": 24},
}


@pytest.mark.parametrize("name", BILLIONS_OF_PARAMETERS)
def test_the_graph_has_the_published_number_of_parameters(tmp_path, name):
    graph = describe_model(save_shape(tmp_path, name)).graph
    assert round(graph.parameters / 1e9, 2) == BILLIONS_OF_PARAMETERS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHRUNK)
def test_a_layer_of_real_width_agrees_with_the_reference(tmp_path, name):
    changes = {"num_hidden_layers": 1, "vocab_size": 300} | SHRUNK[name]
    save_shape(tmp_path, name, **changes)

    def logits_of(kernels):
        backend = open_model(tmp_path, kernels, "bfloat16", dummy=True)
        logits = logits_at(backend, [random_ids(40, 0)], [[35, 36, 37, 38, 40]])
        return np.stack(list(logits.values()))

    expected = logits_of(REFERENCE)
    errors = np.linalg.norm(logits_of(NATIVE_HERE[0]) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.02
