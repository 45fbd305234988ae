"""Every config key and tensor of a checkpoint is used, known to be harmless, or refused by name."""

import copy
import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from kvrelay.errors import StartError
from kvrelay.kernels.choice import open_backend
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from support.forward import NATIVE_HERE, Segment, logits_at, open_model, program_for
from support.quantize import FORMATS, GROUPED_SIZES, load_tensors, quantize, save_tensors
from support.reports import planned
from support.shapes import FP8_BY_ROW, INT4_BY_32, compressed, save_shape
from support.tiny import (
    VARIANTS,
    edit_json,
    load_oracle,
    random_ids,
    save_model,
    tiny_config,
)

TOKENS = random_ids(60, 0)
ONE_OF_EACH_TYPE = {model_type: name for name, (model_type, _) in VARIANTS.items()}


def saved_config(variant):
    """Returns the config.json that transformers would save for a tiny model, with every key."""
    return json.loads(tiny_config(variant).to_json_string(use_diff=False))


def describe_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return describe_model(folder)


def comparable_graph(model):
    """Returns each node's fields, with its inputs replaced by their places in the graph."""
    places = {node: place for place, node in enumerate(model.graph.nodes)}

    def comparable(value):
        if isinstance(value, tuple):
            return tuple(map(comparable, value))
        return places.get(value, value)

    return [{name: comparable(value) for name, value in vars(node).items()} for node in places]


def suggested_overrides(message):
    """Returns the --hf-overrides that an error message suggests, as command-line arguments."""
    return re.search(r"(--hf-overrides) '(.*)'", message).groups()


def assert_agrees_with_transformers(folder, like=None):
    backend = open_model(folder, NATIVE_HERE[0], "float32")
    got = logits_at(backend, [TOKENS], [[len(TOKENS)]])[0, len(TOKENS)]
    expected = load_oracle(like or folder)(torch.tensor([TOKENS])).logits[0, -1]
    np.testing.assert_allclose(got, expected, atol=1e-3)


@pytest.mark.parametrize("variant", ONE_OF_EACH_TYPE.values())
def test_a_key_that_is_left_out_means_what_it_means_to_transformers(tmp_path, variant):
    whole = saved_config(variant)
    # Every key of transformers' config class is known.
    assert "metadata" not in str(describe_config(tmp_path, whole).remarks)
    if "n_group" in whole:
        whole["n_routed_experts"] = 16  # room for the default number of groups
    config_class = type(transformers.AutoConfig.for_model(whole["model_type"]))
    compared = 0
    # A wrong value for these shows in the tensors' names or shapes, and is refused there.
    seen_in_tensors = {"num_key_value_heads", "q_lora_rank", "n_shared_experts"}
    for key in whole.keys() - {"model_type", *seen_in_tensors}:
        partial = {name: value for name, value in whole.items() if name != key}
        try:
            ours = comparable_graph(describe_config(tmp_path, partial))
        except StartError:
            continue
        filled = json.loads(config_class(**copy.deepcopy(partial)).to_json_string(use_diff=False))
        assert ours == comparable_graph(describe_config(tmp_path, filled)), key
        compared += 1
    assert compared > len(whole) / 2


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("qwen2-yarn", {"original_max_position_embeddings": 32}),
        ("gpt-oss", {"rope_parameters": None}),
        ("gemma4-moe", {"rope_parameters": None}),
        ("deepseek-v3", {"norm_topk_prob": None, "rope_interleave": None}),
        (
            "deepseek-v3",
            {"routed_scaling_factor": ..., "n_routed_experts": ..., "num_local_experts": 12},
        ),
        ("llama", {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_rare_spellings_give_the_logits_of_transformers(tiny, tmp_path, variant, changes):
    folder = shutil.copytree(tiny(variant), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert_agrees_with_transformers(folder)


_ROPE_BY_LAYER_TYPE = {"full_attention": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("qwen3", {"rope_parameters": _ROPE_BY_LAYER_TYPE}, "rope_parameters.full_attention is {"),
        ("llama", {"rope_scaling": {"type": "dynamic", "alpha": 1000}}, "rope_scaling.alpha"),
        ("llama", {"layer_types": ["sliding_attention"] * 3}, "layer_types has 'sliding"),
        ("qwen3-next", {"use_sliding_window": True}, "use_sliding_window"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters.rope_theta is 5.0"),
        ("gemma4-small", {"num_kv_shared_layers": 3}, "leaves layer 2 no KV of its type"),
        ("glm5", {"indexer_types": ["shared", "full", "full"]}, "the first layer must have"),
        ("minimax-m2", {"attn_type_list": [1, 0, 1]}, "attn_type_list.1 is 0"),
        ("phi4-mini", {"head_dim": 16}, "must each have 4 entries"),
        ("qwen3-moe", {"num_experts": 10, "num_local_experts": 9}, "num_experts and num_local"),
        (
            "qwen3-moe",
            {"use_sliding_window": True, "layer_types": ["full_attention"] * 3},
            "layer_types has full_attention",
        ),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, variant, changes, named):
    with pytest.raises(StartError, match=re.escape(named)):
        describe_config(tmp_path, saved_config(variant) | changes)


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("llama", "is_causal", False),
        ("llama", "sliding_window", 16),
        ("llama", "attention_multiplier", 1.0),
        ("llama", "logit_scale", 0.5),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "rope_interleaved", True),
        ("llama", "use_qk_norm", True),
        ("llama", "no_rope_layers", [1, 1, 0]),
        ("llama", "per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("llama", "transformers_weights", "other.safetensors"),
        ("llama", "text_config", {"rms_norm_eps": 0.1}),
        ("llama", "quantization", {"bits": 4, "group_size": 64}),
        ("llama", "gamma", 0.7),
        ("mistral", "llama_4_scaling", {"beta": 0.1}),
        ("qwen2", "attention_chunk_size", 16),
        ("qwen3-next", "attn_output_gate", False),
        ("deepseek-v3", "index_topk", 2048),
        ("glm4-moe", "swiglu_limit", 7.0),
    ],
)
def test_a_key_of_another_architecture_is_refused_with_a_flag_that_works(
    tmp_path, variant, key, value
):
    (tmp_path / "config.json").write_text(json.dumps(saved_config(variant) | {key: value}))
    (problem,) = planned(tmp_path)["problems"]
    assert f"{key} is {json.dumps(value)}" in problem
    assert planned(tmp_path, *suggested_overrides(problem))["fits"]


def test_keys_in_and_beside_text_config_are_checked_and_overridden(tmp_path):
    save_shape(tmp_path, "llama-4-scout", attn_logit_softcapping=50.0)
    edit_json(tmp_path / "config.json", rope_theta=1.0, hidden_size=5120, vision_config={"a": 1})
    with pytest.raises(StartError) as raised:
        describe_model(tmp_path)
    listed = str(raised.value).splitlines()[1:-1]
    assert listed == [
        "  text_config.attn_logit_softcapping is 50.0",
        "  rope_theta is 1.0, outside text_config. To apply it, put it inside",
    ]
    overrides = json.loads(re.search(r"'(.*)'\.$", str(raised.value))[1])
    overrides["text_config"]["num_hidden_layers"] = 2
    assert describe_model(tmp_path, overrides).config.num_hidden_layers == 2


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_OLD_SPELLING = {"rope_theta": 5000.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
_NEW_SPELLING = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0}}


@pytest.mark.parametrize("saved", [_OLD_SPELLING, _NEW_SPELLING])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": _YARN}, ("yarn", 4.0, 5000.0)),
        ({"rope_parameters": _YARN}, ("yarn", 4.0, 5000.0)),
        ({"rope_scaling": None}, ("default", None, 5000.0)),
        ({"rope_theta": 7.0}, ("linear", 2.0, 7.0)),
    ],
)
def test_an_override_of_rope_counts_however_the_file_spells_it(
    tmp_path, saved, overrides, expected
):
    describe_config(tmp_path, saved_config("llama") | {"rope_parameters": None} | saved)
    rope = describe_model(tmp_path, overrides).config.rope_parameters
    assert (rope.rope_type, rope.factor, rope.rope_theta) == expected


@pytest.mark.parametrize(
    ("variant", "overrides", "same_as"),
    [
        ("glm5", {"use_index_cache": True, "index_topk_freq": 1}, {"indexer_types": ["full"] * 3}),
        ("glm5", {"index_topk_pattern": "FSF"}, {"indexer_types": ["full", "shared", "full"]}),
        ("glm5", {"first_k_dense_replace": 0}, {"mlp_layer_types": ["sparse"] * 3}),
        ("gpt-oss", {"rope_scaling": None}, {"rope_parameters": {"rope_theta": 5000.0}}),
        (
            "gemma4-small",
            {"rope_theta": 7.0, "rope_local_base_freq": 9.0},
            {
                "rope_parameters": {
                    "full_attention": {"rope_type": "proportional", "rope_theta": 7.0}
                    | {"partial_rotary_factor": 0.25},
                    "sliding_attention": {"rope_theta": 9.0},
                    "rope_type": "default",
                    "rope_theta": None,
                }
            },
        ),
    ],
)
def test_an_override_wins_over_what_the_file_spells_out(tmp_path, variant, overrides, same_as):
    saved = saved_config(variant)
    expected = comparable_graph(describe_config(tmp_path, saved | same_as))
    assert comparable_graph(describe_config(tmp_path, saved)) != expected
    assert comparable_graph(describe_model(tmp_path, overrides)) == expected


def test_a_head_that_gptq_names_and_leaves_plain_is_sized_as_plain(tmp_path):
    def weight_bytes(**changes):
        save_shape(tmp_path, "llama-3.1-8b", quantization_config=_GPTQ | changes)
        return planned(tmp_path, "--gpus", "1xH100")["weight_bytes_per_gpu"]

    assert weight_bytes(dynamic={"lm_head": {}}) == weight_bytes() > weight_bytes(lm_head=True)


def test_an_override_inside_text_config_keeps_the_rest_of_its_section(tmp_path):
    save_shape(tmp_path, "llama-4-scout")
    overrides = {"text_config": {"rope_parameters": {"factor": 32.0}}}
    rope = describe_model(tmp_path, overrides).config.rope_parameters
    assert (rope.rope_type, rope.factor, rope.rope_theta) == ("llama3", 32.0, 500_000.0)


@pytest.mark.parametrize(
    ("variant", "published"),
    [
        (
            "gemma3",
            {"rope_parameters": ..., "layer_types": ..., "sliding_window_pattern": 3}
            | {"rope_theta": 50000.0, "rope_local_base_freq": 500.0}
            | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        ),
        (
            "gemma4-moe",
            {"per_layer_config": ..., "global_head_dim": 40, "num_global_key_value_heads": 1},
        ),
        ("minimax-m2", {"rope_parameters": ..., "rope_theta": 5000.0, "rotary_dim": 12}),
        ("glm5", {"indexer_types": ..., "index_topk_pattern": "FFS"}),
        ("glm5", {"indexer_types": ..., "index_topk_freq": 4, "mlp_layer_types": ...}),
        (
            "phi4-mini",
            {"rope_parameters": ..., "rope_theta": 5000.0, "partial_rotary_factor": 0.5}
            | {
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1.0, 1.1, 1.3],
                    "long_factor": [1.5, 3.0, 7.0],
                }
            },
        ),
    ],
)
def test_a_publishers_spelling_gives_the_graph_that_transformers_own_does(
    tmp_path, variant, published
):
    expected = comparable_graph(describe_config(tmp_path, saved_config(variant)))
    edit_json(tmp_path / "config.json", **published)
    assert comparable_graph(describe_model(tmp_path)) == expected


def test_longrope_takes_its_short_factors_if_no_sequence_can_need_the_long_ones(tmp_path):
    folder = save_model(tmp_path, "phi4-mini", original_max_position_embeddings=64)
    assert "--max-model-len 64" in describe_model(folder, max_model_len=65).remarks[0]
    model = describe_model(folder, max_model_len=64)
    assert not model.remarks
    backend = open_backend(NATIVE_HERE[0], program_for(model, "float32"))
    (got,) = backend.forward([Segment(0, TOKENS, tables=[range(1, 5)])])
    expected = load_oracle(folder)(torch.tensor([TOKENS])).logits[0, -1]
    np.testing.assert_allclose(got, expected, atol=1e-3)


def test_metadata_changes_nothing_and_what_is_unknown_is_named(tmp_path):
    plain = saved_config("llama-3")
    known = {
        "unsloth_fixed": True,
        "unsloth_version": "2025.1",
        "_name_or_path": "a/b",
        "is_llama_config": True,
        "rope_interleaved": False,
        "use_mrope": False,
        "sliding_window": 16,
        "use_sliding_window": False,
        "max_window_layers": 21,
        "num_train_epochs": 3,
        "learning_rate": 1e-5,
        "max_seq_length": 4096,
        "top_k": 50,
        "aux_loss_alpha": 0.001,
        "seq_aux": True,
        "ep_size": 1,
        "logit_scale": 1.0,
        "transformers.js_config": {"kv_cache_dtype": "float16"},
        "image_token_id": 5,
    }
    model = describe_config(tmp_path, plain | known | {"tuned_by": "us", "recipe": {"rounds": 2}})
    assert model.remarks == (
        "These keys of config.json are taken to be metadata: tuned_by, recipe.",
    )
    assert model.remarks[0] in planned(tmp_path)["notes"]
    assert model.config == describe_config(tmp_path, plain).config


_GPTQ = FORMATS["gptq"][0]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (_GPTQ | {"format": "marlin"}, "format is 'marlin'"),
        (_GPTQ | {"is_marlin_format": True}, "is_marlin_format is true"),
        (_GPTQ | {"rotation": "hadamard"}, 'rotation is "hadamard"'),
        (FORMATS["awq"][0] | {"format": "gemv"}, "format is 'gemv'"),
        (FORMATS["awq"][0] | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "quant_algo is 'MXFP8'"),
        (compressed(INT4_BY_32 | {"sub_block_structure": [1, 8]}), "sub_block_structure is"),
        (
            compressed(FP8_BY_ROW) | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparsity_config.format is",
        ),
    ],
)
def test_a_quantization_key_that_is_not_implemented_is_refused(tmp_path, config, named):
    save_shape(tmp_path, "qwen3-0.6b", quantization_config=config)
    with pytest.raises(StartError, match=named):
        describe_model(tmp_path)


def test_what_the_quantizers_write_is_all_known(tmp_path):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    groups = {"group_0": preset_name_to_scheme("W8A8", ["Linear"])}
    for config in (
        transformers.GPTQConfig(4, dataset="c4", model_seqlen=2048).to_dict(),
        transformers.AwqConfig().to_dict(),
        transformers.FineGrainedFP8Config().to_dict(),
        transformers.BitsAndBytesConfig(load_in_8bit=True).to_dict(),
        QuantizationConfig(config_groups=groups, format="int-quantized").model_dump(mode="json"),
    ):
        assert describe_model(save_shape(tmp_path, "qwen3-0.6b", quantization_config=config)).scheme


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """A tiny Llama whose matrices have whole quantization groups."""
    return save_model(tmp_path_factory.mktemp("grouped"), "llama", **GROUPED_SIZES)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        (
            "fp8-tensor",
            "hf_quant_config.json",
            {"producer": {}, "quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
        ),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (
            "gptq-v2-8bit",
            "quantize_config.json",
            {"bits": 8, "group_size": 32, "format": "gptq_v2"},
        ),
    ],
)
def test_a_scheme_in_a_file_of_its_own_is_used(grouped, tmp_path, name, file, content):
    folder, dequantized = quantize(grouped, tmp_path, name)
    edit_json(folder / "config.json", quantization_config=...)
    (folder / file).write_text(json.dumps(content))
    assert_agrees_with_transformers(folder, like=dequantized)
    from_headers = planned(folder)["weight_bytes_per_gpu"]
    (folder / "model.safetensors").unlink()
    assert planned(folder)["weight_bytes_per_gpu"] == from_headers


def test_a_zero_point_that_the_scheme_denies_must_be_zero(grouped, tmp_path):
    folder, _ = quantize(grouped, tmp_path, "w8a8")
    name = "model.layers.0.mlp.up_proj.weight_zero_point"
    zeros = torch.zeros(160, 1, dtype=torch.int8)
    tensors = load_tensors(folder)
    open_weights(describe_model(save_tensors(tmp_path / "a", tensors | {name: zeros}, folder)))
    shifted = save_tensors(tmp_path / "b", tensors | {name: zeros + 3}, folder)
    with pytest.raises(StartError, match=f"{name} .* is not zero"):
        open_weights(describe_model(shifted))


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "logit_scale",
        "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight",
        "model.layers.0.self_attn.rotary_emb.learned_phase",
        "model.layers.0.mlp.k_scale",
        "language_model.model.norm.weight",
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(tiny, tmp_path, name):
    tensors = load_tensors(tiny("llama")) | {name: torch.ones(72)}
    folder = save_tensors(tmp_path / "model", tensors, tiny("llama"))
    with pytest.raises(StartError, match=name.removeprefix("language_model.")):
        open_weights(describe_model(folder))


def test_harmless_tensors_and_a_copy_of_a_tied_head_load_and_another_head_does_not(tiny, tmp_path):
    plain = tiny("llama-biased-tied")
    tensors = load_tensors(plain)
    embedding = tensors["model.embed_tokens.weight"]
    harmless = (
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.mlp.up_proj.input_scale",
        "mtp.fc.weight",
        "vision_model.class_embedding",
        "v_head.summary.weight",
    )
    extra = dict.fromkeys(harmless, torch.ones(1)) | {"lm_head.weight": embedding.double()}
    padded = save_tensors(tmp_path / "padded", tensors | extra, plain)
    digests = {open_weights(describe_model(folder)).digest_share() for folder in (plain, padded)}
    assert len(digests) == 1

    head = embedding.clone()
    head[-1, -1] += 1
    untied = save_tensors(tmp_path / "untied", tensors | {"lm_head.weight": head}, plain)
    problems = "\n".join(planned(untied)["problems"])
    assert "lm_head.weight differs from the embedding" in problems
    assert planned(untied, *suggested_overrides(problems))["fits"]


def test_files_that_would_go_unused_are_refused(llama_copy):
    save_file(load_tensors(llama_copy), llama_copy / "model.safetensors")
    with pytest.raises(StartError, match=r"has model\.safetensors, and a .* that lists other"):
        open_weights(describe_model(llama_copy))
    (llama_copy / "adapter_config.json").write_text("{}")
    with pytest.raises(StartError, match=r"adapter_config\.json, and adapters are not applied"):
        describe_model(llama_copy)
