"""Pages on disk outlive a release, so block hashes must change with the model and nothing else."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.cache.block_hash import BlockHasher
from kvrelay.errors import StartError
from kvrelay.graph.weights import Codec, InputScaling
from kvrelay.models.loader.canonical import config_text, rope_text
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.loader.scheme import Rule, Scheme
from kvrelay.models.registry import describe_model
from kvrelay.services.runtime.fingerprint import block_hash_seed, short_hash
from kvrelay.services.worker.load import _identity

HASHES = ["8646be72eb8decdb01515acf7e5ef43e", "e97680d46d67482983789feb4d129fb3"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    model = describe_model(tmp_path)
    tensors = {
        weight.name: np.arange(np.prod(weight.shape), dtype=np.float32).reshape(weight.shape)
        for weight in model.graph.tensors
    }
    save_file(tensors, tmp_path / "model.safetensors")
    return model


def test_a_models_block_hashes_are_those_of_earlier_releases(model):
    """If this fails, an upgrade orphans every page that users have on disk."""
    weights = open_weights(model)
    options = EngineOptions(dtype="bfloat16", device="cpu")
    fingerprint = _identity(model, options, "cpu-portable", weights, tokenizer_json="{}")
    fingerprint["weights"] = short_hash(str(weights.digest_share()))
    salt = f"{short_hash('an API key')}:a salt"
    hashes = BlockHasher(block_hash_seed(fingerprint), salt, 16).extend(range(32))
    assert [each.hex() for each in hashes] == HASHES


def test_the_protocol_is_the_only_field_that_block_hashes_ignore():
    fingerprint = {"protocol": "8", "weights": "a", "dtype": "bfloat16"}
    seed = block_hash_seed(fingerprint)
    ignored = [name for name in fingerprint if block_hash_seed(fingerprint | {name: "9"}) == seed]
    assert ignored == ["protocol"]


def test_a_later_releases_config_field_counts_only_where_a_model_sets_it(model):
    class LaterConfig(type(model.config), frozen=True):
        new_gain: float = 1.0

    def text_with(**fields):
        return config_text(replace(model, config=LaterConfig.model_validate(CONFIG | fields)))

    assert text_with() == text_with(new_gain=1.0) == config_text(model)
    assert text_with(new_gain=2.0) != config_text(model)


def test_all_that_gives_the_same_tensors_other_kv_gives_other_hashes(model):
    fp8 = Rule(Codec.FP8)
    schemes = [
        Scheme("fp8", (fp8,)),
        Scheme("fp8", (replace(fp8, input_scaling=InputScaling.PER_TOKEN),)),
        Scheme("gptq", (Rule(Codec.INT4),)),
        Scheme("gptq", (Rule(Codec.INT4),), zero_offset=1),
    ]
    models = [
        model,
        replace(model, family=replace(model.family, architecture="AnotherForCausalLM")),
        describe_model(model.folder, {"rms_norm_eps": 1e-5}),
        describe_model(model.folder, {"rope_theta": 500.0}),
        *(replace(model, scheme=scheme) for scheme in schemes),
    ]
    assert len({config_text(each) + rope_text(each) for each in models}) == len(models)


def test_the_length_changes_the_hashes_only_where_it_changes_rope(model):
    def texts(overrides):
        lengths = (32, 128)
        return {rope_text(describe_model(model.folder, overrides, each)) for each in lengths}

    longrope = {
        "rope_type": "longrope",
        "original_max_position_embeddings": 32,
        "short_factor": [1.0] * 4,
        "long_factor": [2.0] * 4,
    }
    assert len(texts({})) == 1
    assert len(texts({"rope_scaling": longrope})) == 2


def test_weights_that_are_saved_anew_during_a_start_are_not_hashed_as_the_loaded_ones(model):
    weights = open_weights(model)
    os.utime(model.folder / "model.safetensors", (1, 1))
    with pytest.raises(StartError, match=r"model\.safetensors changed while the model was loading"):
        weights.digest_share()
