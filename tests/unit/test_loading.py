"""Reading a model's config and tensors, and the errors for those that are wrong."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.errors import StartError
from kvrelay.models.loader.checkpoint import Checkpoint
from kvrelay.models.reading import read_json, read_text
from kvrelay.models.registry import describe_model
from kvrelay.text.assets import read_assets
from kvrelay.text.tokenizer_files import read_tokenizer
from support.tiny import VOCAB_SIZE, edit_json

UP_PROJ = "model.layers.1.mlp.up_proj.weight"


def replace_tensor(folder, name, tensor):
    """Saves the tensor in the file that has UP_PROJ. A tensor of None is removed."""
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    path = folder / weight_map[UP_PROJ]
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    if tensor is None:
        del tensors[name]
    else:
        tensors[name] = tensor
    save_file(tensors, path)


def digest(folder):
    checkpoint = Checkpoint(describe_model(folder))
    assert checkpoint.digest_share() == sum(checkpoint.digest_share(part, 3) for part in range(3))
    return checkpoint.digest_share()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (UP_PROJ, None, f"{UP_PROJ} is missing"),
        (UP_PROJ, torch.zeros(72, 101), rf"{UP_PROJ} has shape \[72, 101\], not \[101, 72\]"),
        (UP_PROJ, torch.zeros(101, 72, dtype=torch.int8), f"{UP_PROJ} is stored as I8"),
        (UP_PROJ.replace("weight", "bias"), torch.zeros(101), "up_proj.bias is in the checkpoint"),
    ],
)
def test_a_wrong_tensor_is_named(llama_copy, name, tensor, message):
    replace_tensor(llama_copy, name, tensor)
    with pytest.raises(StartError, match=message):
        Checkpoint(describe_model(llama_copy))


def test_a_truncated_or_missing_weight_file_is_named(llama_copy):
    first, *others = sorted(llama_copy.glob("*.safetensors"))
    assert others
    first.write_bytes(first.read_bytes()[:-10])
    with pytest.raises(StartError, match=f"{first.name} is truncated"):
        Checkpoint(describe_model(llama_copy))
    first.unlink()
    with pytest.raises(StartError, match=f"{first.name} is missing"):
        Checkpoint(describe_model(llama_copy))


def test_the_digest_follows_the_weights_and_not_the_folder(tiny, llama_copy):
    assert digest(llama_copy) == digest(tiny("llama"))
    replace_tensor(llama_copy, UP_PROJ, torch.zeros(101, 72))
    assert digest(llama_copy) != digest(tiny("llama"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForCausalLM is the one"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope_type is 'axial'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs a factor"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "rope_theta other than 1"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq'. Supported: compressed"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(llama_copy, changes, message):
    edit_json(llama_copy / "config.json", **changes)
    with pytest.raises(StartError, match=message):
        describe_model(llama_copy)


def test_the_older_rope_spelling_means_the_same(llama_copy):
    config = llama_copy / "config.json"
    edit_json(config, rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0})
    newer = describe_model(llama_copy).config
    old = {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4}}
    edit_json(
        config,
        rope_parameters=...,
        head_dim=...,
        hidden_size=72.0,
        partial_rotary_factor=1.0,
        **old,
    )
    assert describe_model(llama_copy).config == newer
    assert newer.max_positions == 4096


def test_files_saved_on_windows_load_as_clean_ones_do(tiny, llama_copy):
    for path in llama_copy.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert describe_model(llama_copy).config == describe_model(tiny("llama")).config
    text = read_tokenizer(llama_copy)
    assert text == read_tokenizer(tiny("llama"))
    assert read_assets(llama_copy, text, VOCAB_SIZE) == read_assets(tiny("llama"), text, VOCAB_SIZE)


def test_json_settings_may_be_in_utf16(tiny, llama_copy):
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        path = llama_copy / name
        path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert describe_model(llama_copy).config == describe_model(tiny("llama")).config
    text = read_tokenizer(llama_copy)
    assert read_assets(llama_copy, text, VOCAB_SIZE) == read_assets(tiny("llama"), text, VOCAB_SIZE)


@pytest.mark.parametrize(
    ("read", "encoding"), [(read_text, "utf-16"), (read_text, "cp1252"), (read_json, "cp1252")]
)
def test_a_file_that_cannot_be_decoded_is_named(tmp_path, read, encoding):
    path = tmp_path / "settings.json"
    path.write_text('{"name": "café"}', encoding=encoding)
    with pytest.raises(StartError, match=r"settings\.json is not UTF-8 text: .* Save it as UTF-8"):
        read(path)
