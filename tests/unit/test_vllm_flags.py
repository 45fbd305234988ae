"""What becomes of vLLM's dotted flags, and of those that kvrelay has no counterpart for."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.cli import flags
from kvrelay.cli.vllm_flags import VLLM_FLAGS, NoEffect, Refused
from kvrelay.config.commands import ServeConfig

KWARGS = "--default-chat-template-kwargs"


def parsed(line, command="serve"):
    return flags.parse([command, "m", *shlex.split(line)])


def kwargs_of(config):
    return json.loads(config.default_chat_template_kwargs)


def misuse(capsys, line):
    with pytest.raises(SystemExit) as ended:
        parsed(line)
    assert ended.value.code == 2
    return capsys.readouterr().err.splitlines()[0]


@pytest.fixture(autouse=True)
def no_variables_of_vllm(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def config_file(tmp_path):
    def write(text):
        path = tmp_path / "config.yaml"
        path.write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    "line",
    [
        "--speculative-config.method ngram --speculative-config.num_speculative_tokens 3",
        "--speculative_config.method=ngram --speculative_config.num_speculative_tokens=3",
        "-sc.method ngram -sc.num_speculative_tokens=3",
        "--spec-method ngram --spec_tokens=3",
        """-sc.num_speculative_tokens 3 -sc '{"method": "ngram", "num_speculative_tokens": 9}'""",
    ],
)
def test_dotted_flags_mean_their_json_form(line):
    config = parsed(line)
    assert json.loads(config.speculative_config) == {"method": "ngram", "num_speculative_tokens": 3}
    assert config.max_draft_tokens == 3


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("false", False),
        ("False", False),
        ("null", None),
        ("-1.5", -1.5),
        ("32K", 32768),
        ("high", "high"),
        ("a=b.c", "a=b.c"),
        ("", ""),
        ('"12"', "12"),
        ('[1, {"a_b": 2}]', [1, {"a_b": 2}]),
    ],
)
def test_a_dotted_value_is_json_or_a_size_or_text(text, value):
    for separator in " =":
        config = parsed(f"{KWARGS}.my_key{separator}{shlex.quote(text)}")
        assert config.default_chat_template_kwargs == json.dumps({"my_key": value})


def test_a_plus_adds_to_a_list():
    config = parsed(f"""{KWARGS} '{{"a": ["w"]}}' {KWARGS}.a+ -x {KWARGS}.a+=y,1""")
    assert kwargs_of(config) == {"a": ["w", "-x", "y", "1"]}


def leaves(tree, path=()):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        else:
            yield ".".join((*path, key)), value


KEYS = st.sampled_from(["a", "b_c", "d-e", "0"])
LEAVES = st.none() | st.booleans() | st.integers() | st.text("a1.=- ") | st.lists(st.integers())
TREES = st.dictionaries(
    KEYS, st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner, min_size=1)), min_size=1
)


@settings(max_examples=25)
@given(TREES)
def test_any_object_can_be_given_key_by_key(tmp_path_factory, tree):
    entries = [(f"{KWARGS}.{path}", json.dumps(value)) for path, value in leaves(tree)]
    assert kwargs_of(parsed(shlex.join(word for entry in entries for word in entry))) == tree
    path = tmp_path_factory.mktemp("dotted") / "config.yaml"
    path.write_text("".join(f"{name[2:]}: {value}\n" for name, value in entries))
    assert kwargs_of(parsed(f"--config {path}")) == tree


def test_dotted_keys_of_a_file_and_of_the_command_line_are_merged(config_file):
    path = config_file(
        "default_chat_template_kwargs.enable_thinking: no\n"
        "default-chat-template-kwargs: {effort: low, tags: [a]}\n"
        "default-chat-template-kwargs.tags+: [b, c]\n"
        "default-chat-template-kwargs.version: '1.10'\n"
        "hf-overrides.text_config.rope_theta: 1e6\n"
    )
    config = parsed(f"{KWARGS}.effort high --config {path}")
    expected = {"enable_thinking": False, "effort": "high", "tags": ["a", "b", "c"]}
    assert kwargs_of(config) == expected | {"version": "1.10"}
    assert config.config_overrides == {"text_config": {"rope_theta": 1e6}}
    assert kwargs_of(parsed(f"""--config {path} {KWARGS} '{{"x": 1}}'""")) == {"x": 1}


def test_a_word_after_a_dotted_flag_does_not_become_an_api_key(capsys):
    assert "unrecognized arguments" in misuse(capsys, f"--api-key k {KWARGS}.greeting good day")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--speculative-confg.method ngram", "Did you mean --speculative-config?"),
        ("--port.a 1", "--port takes no JSON"),
        ("--hf-overrides.a --port 1", "--hf-overrides.a: expected one argument"),
        ("--hf-overrides.a", "expected one argument"),
        ("--hf-overrides..a 1", "is not like --hf-overrides.key"),
        ("--hf-overrides" + ".a" * 5000 + " 1", "is not like --hf-overrides.key"),
        ("--hf-overrides.a 1 --hf-overrides.a+ x", "adds to a list"),
        ("--hf-overrides [] --hf-overrides.a 1", "is not JSON like"),
        ("--hf-overrides.text_config.eos_token_id 1", "cannot set eos_token_id"),
        ("-sc.method ngrm", "the only method is ngram"),
        ("-sc.method mtp -sc.rejection_sample_method synthetic", "the only method is ngram"),
        ("--block-size large", "invalid number value"),
        ("--tokenizer-mode deepseek_v4", "--tokenizer-mode deepseek_v4 is not supported"),
        ("--load-format pt", "save the model as safetensors"),
        ("--kv-cache-dtype fp8_e5m2", "use fp8"),
        ("--kv-cache-dtype int3", "invalid choice: 'int3' (choose from auto,"),
        ("--quantization ascend", "that format is not read"),
        ("--mamba-ssm-cache-dtype float16", "recurrent states are float32"),
        ("--attention_config.use_fp4_indexer_cache True", "use_fp4_indexer_cache is not supported"),
        ("--attention-config TRITON", "is not JSON like"),
        ("--structured-outputs-config.disable_any_whitespace true", "is not supported"),
        ("--reasoning-config.reasoning_parser a --reasoning-parser b", "different parsers"),
        ("--tool-server demo", "Have the client run them"),
        ("--nnodes 2", "--distributed-executor-backend ray"),
        ("--hf-token hunter2", "set HF_TOKEN"),
        ("--fitted-context 8", "there is no flag"),
    ],
    ids=lambda value: value[:40],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(capsys, line, cause):
    said = misuse(capsys, line)
    assert cause in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "port: 1\nspeculative-confg.method: ngram",
            "line 2: there is no flag --speculative-confg.",
        ),
        ("port: 1\nspeculative-config.method: ngrm", "line 2: argument --speculative-config"),
        ("spec-tokens: 0\nspec-method: ngram", "lines 1, 2: argument --speculative-config"),
        ("hf-overrides.a:", "line 1: --hf-overrides.a has no value"),
        ("port: 1\ntool-server: demo", "line 2: --tool-server is not supported"),
        ("hf-overrides.a: 1\nhf_overrides.a: 2", "line 2: --hf-overrides.a is given twice"),
        ("hf-overrides.a: [2024-01-01]", "line 1: --hf-overrides.a takes a plain value"),
    ],
)
def test_a_wrong_entry_of_a_file_is_named_by_its_line(capsys, config_file, text, cause):
    assert cause in misuse(capsys, f"--config {config_file(text)}")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("-O3", "-O"),
        ("-O.mode=3", "-O"),
        ("-cc.custom_ops+ -rms_norm -cc.pass_config.fuse_norm_quant=True", "--compilation-config"),
        ("--kernel-config.enable_flashinfer_autotune=False", "--kernel-config"),
        ("--attention_config.use_fp4_indexer_cache False", "--attention-config"),
        ("--limit-mm-per-prompt.video 0", "--limit-mm-per-prompt"),
        ("--block-size 128", "--block-size 128"),
        ("--load-format fastsafetensors", "--load-format fastsafetensors"),
        ("--tokenizer_mode mistral", "--tokenizer-mode mistral"),
        ("--max-seq-len-to-capture 32k", "--max-seq-len-to-capture"),
        ("--seed None", "--seed"),
        ("-dcp 8", "--decode-context-parallel-size 8"),
        ("--disable-chunked-prefill", "--no-enable-chunked-prefill"),
        ("-sc.method mtp -sc.num_speculative_tokens 1", "--speculative-config"),
        ("""-sc '{"model": "org/eagle-head", "moe_backend": "triton"}'""", "--speculative-config"),
    ],
)
def test_what_changes_no_reply_is_accepted_with_one_line(capsys, line, named):
    assert parsed(line) == parsed("")
    (notice,) = capsys.readouterr().err.splitlines()
    assert notice.startswith(f"{named} has no effect here: ")


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("-pp 1 --block-size 16 --mamba-ssm-cache-dtype float32 --no-enable-lora", ""),
        ("--load-format hf --tokenizer-mode auto --runner generate", ""),
        ("--disable-prefix-caching", "--no-enable-prefix-caching"),
        ("--kv-cache-memory=1G", "--kv-cache-memory-bytes 1073741824"),
        ("-q auto_awq", "-q awq"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        ("--reasoning-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
    ],
)
def test_what_is_honoured_under_another_name_needs_no_notice(capsys, line, ours):
    assert parsed(line) == parsed(ours)
    assert capsys.readouterr().err == ""


def test_vllms_variables_are_named_without_their_values(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FLASHINFER")
    parsed("")
    said = capsys.readouterr().err
    assert said == "These variables of vLLM's have no effect here: VLLM_ATTENTION_BACKEND.\n"


def test_every_flag_of_the_table_is_answered_as_the_table_says(capsys):
    samples = {"JSON": "{}", "N": "2", "N...": "2 4", "NAME...": "a b"}
    lines = {NoEffect: [], Refused: []}
    for usage, rule in VLLM_FLAGS.items():
        name, *rest = usage.split()
        value = samples.get(rest[-1], "x") if rest else ""
        lines.get(type(rule), []).append((name, f"{name} {value}"))

    for is_negation in (False, True):  # A switch and its negation cannot be given together.
        chosen = [each for each in lines[NoEffect] if each[0].startswith("--no-") == is_negation]
        assert parsed(" ".join(line for _, line in chosen)) == parsed("")
        named = [notice.split()[0] for notice in capsys.readouterr().err.splitlines()]
        assert named == [name for name, _ in chosen]
    for name, line in lines[Refused]:
        assert f"{name} is not supported: " in misuse(capsys, line)


def test_the_page_for_vllms_users_names_only_flags_that_exist():
    page = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    known = {word for usage in VLLM_FLAGS for word in usage.split()}
    known |= {ServeConfig.flag_name(name) for name in ServeConfig.field_names()}
    known |= {"--config", "--gpus", "--gpu"}
    named = set(re.findall(r"(?<![\w-])--[a-z][a-z\d-]+\b(?![-_*])", page))
    assert {re.sub("^--(no-enable|disable)-", "--enable-", flag) for flag in named - known} <= known
