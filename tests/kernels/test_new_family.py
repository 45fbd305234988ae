"""A family that needs no new op is one short declaration and one line in the registry.

kvrelay ships neither of these two. Each is written as it would be in kvrelay/models/families/.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
import pytest
import torch
from pydantic import PositiveFloat

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.kernels.choice import REFERENCE
from kvrelay.models.config import ModelConfig
from kvrelay.models.family import Family
from kvrelay.models.layers import Decoder
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import FAMILIES, describe_model
from kvrelay.models.shard import Shard
from support.forward import NATIVE_HERE, logits_at, open_model
from support.quantize import load_tensors, save_tensors
from support.reports import planned
from support.tiny import VARIANTS, load_oracle, random_ids, save_model


class GraniteConfig(ModelConfig, frozen=True):
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0


def granite(config, shard):
    """Llama, with a factor on the embeddings, the scores, each sublayer and the logits."""
    decoder = Decoder(config, shard)
    x = ops.Scale(decoder.embed(), config.embedding_multiplier)
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        attention = layer.attention(normed, scale=config.attention_multiplier)
        x = layer.add(x, attention, scale=config.residual_multiplier)
        normed = layer.norm(x, "post_attention_layernorm")
        mlp = layer.mlp(normed, config.intermediate_size)
        x = layer.add(x, mlp, scale=config.residual_multiplier)
    return ops.Scale(decoder.lm_head(decoder.final_norm(x)), 1 / config.logits_scaling)


GRANITE = Family(architecture="GraniteForCausalLM", build=granite, config=GraniteConfig)


class GemmaConfig(ModelConfig, frozen=True):
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True


def gemma(config, shard):
    """Llama, with scaled embeddings, norms that multiply by 1 + weight, and GELU in the MLP."""
    decoder = Decoder(config, shard, norm_offset=1.0)
    x = ops.Scale(decoder.embed(), config.hidden_size**0.5)
    for layer in decoder.layers():
        normed = layer.norm(x, "input_layernorm")
        x = layer.add(x, layer.attention(normed))
        normed = layer.norm(x, "post_attention_layernorm")
        x = layer.add(x, layer.mlp(normed, config.intermediate_size, glu=ops.GEGLU))
    return decoder.lm_head(decoder.final_norm(x))


GEMMA = Family(architecture="GemmaForCausalLM", build=gemma, config=GemmaConfig)


TINY_FIELDS = {
    "granite": {
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.5,
        "residual_multiplier": 0.22,
        "logits_scaling": 0.4,
    },
    "gemma": {"head_dim": 24},
}
TOKENS = random_ids(50, 0)
STEP_ENDS = [1, 33, 49, 50]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", f"{__name__}:GRANITE")
    monkeypatch.setitem(FAMILIES, "gemma", f"{__name__}:GEMMA")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A tiny model of each family, as transformers saves it."""
    with pytest.MonkeyPatch.context() as patch:
        for model_type, fields in TINY_FIELDS.items():
            patch.setitem(VARIANTS, model_type, (model_type, fields))
        return {name: save_model(tmp_path_factory.mktemp(name), name) for name in TINY_FIELDS}


@pytest.mark.parametrize("model_type", TINY_FIELDS)
def test_a_new_family_gives_the_logits_of_transformers(folders, model_type):
    folder = folders[model_type]
    expected = load_oracle(folder)(torch.tensor([TOKENS])).logits[0]
    for kernels in [REFERENCE, *NATIVE_HERE]:
        logits = logits_at(open_model(folder, kernels, "float32"), [TOKENS], [STEP_ENDS])
        for end in STEP_ENDS:
            np.testing.assert_allclose(logits[0, end], expected[end - 1], atol=5e-4)


@pytest.mark.parametrize("model_type", TINY_FIELDS)
def test_a_new_family_is_planned_sharded_and_quantized(folders, model_type):
    folder = folders[model_type]
    whole = planned(folder)
    assert whole["fits"]
    assert whole["parameters"] == load_oracle(folder).num_parameters()
    for flags in (["-tp", 2], ["--quantization", "int8"]):
        assert planned(folder, *flags)["weight_bytes_per_gpu"] < whole["weight_bytes_per_gpu"]


def test_every_rank_adds_a_scaled_sublayer_after_the_all_reduce(folders):
    model = describe_model(folders["granite"])
    for rank in range(2):
        nodes = model.on_rank(Shard(rank, size=2)).graph.nodes
        additions = [node for node in nodes if isinstance(node, ops.Add)]
        assert len(additions) == 2 * model.config.num_hidden_layers
        for addition in additions:
            all_reduce = addition.y.x
            assert isinstance(all_reduce, ops.AllReduce)
            assert all_reduce.x.residual is None


def test_a_family_says_which_further_tensors_it_skips(folders, tmp_path):
    tensors = load_tensors(folders["granite"]) | {"draft_head.0.weight": torch.ones(1)}
    model = describe_model(save_tensors(tmp_path / "model", tensors, folders["granite"]))
    with pytest.raises(StartError, match=r"draft_head\.0\.weight is in the checkpoint"):
        open_weights(model)
    tolerant = replace(GRANITE, skipped_tensors=(r"draft_head\..*",))
    open_weights(replace(model, family=tolerant))
