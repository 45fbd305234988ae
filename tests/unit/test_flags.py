import pytest

from kvrelay.cli import flags
from support import reports


def parsed(*words, command="serve"):
    return vars(flags.parse([command, *map(str, words)])) | {"config": None}


def misuse(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        flags.parse(list(map(str, words)))
    assert ended.value.code == 2
    said = capsys.readouterr().err
    assert len(said.splitlines()) == 2
    return said


def as_yaml(words):
    entries = " ".join(words).removeprefix("--").split(" --")
    return "".join(f"{': '.join([*entry.split(), 'true'][:2])}\n" for entry in entries)


@pytest.mark.parametrize(
    "words", [reports.SCOUT, reports.QWEN_NEXT, reports.GLM, reports.KIMI, reports.DEEPSEEK_ON_RAY]
)
def test_a_vllm_line_means_the_same_with_underscores_and_from_a_file(tmp_path, words):
    expected = parsed("org/my_model", *words)
    assert str(expected["max_model_len"]) == words[words.index("--max-model-len") + 1]
    underscored = [f"--{w[2:].replace('-', '_')}" if w.startswith("--") else w for w in words]
    assert parsed("--model=org/my_model", *underscored) | {"model_flag": None} == expected
    path = tmp_path / "config.yaml"
    for text in (as_yaml(words), as_yaml(underscored)):
        for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
            path.write_text(text, encoding=encoding, newline=newline)
            assert parsed("org/my_model", "--config", path) == expected


def test_a_flag_without_effect_says_so_once():
    notices = parsed("--swap-space", 4, "m", *reports.QWEN_NEXT, "--swap_space=8")["notices"]
    assert [line.partition(" has no effect here: ")[0] for line in notices.values()] == [
        "--swap-space",
        "--max-seq-len-to-capture",
    ]


def test_flags_for_a_gpu_are_said_to_be_idle_on_the_cpu(tiny):
    words = ["--device", "cpu", "--enforce-eager", "--cpu-offload-gb", 1]
    (note,) = reports.planned(tiny("llama"), *words)["notes"]
    assert note == "Without effect on the CPU: --cpu-offload-gb, --enforce-eager."


def test_the_command_line_wins_and_values_stay_as_written(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "model: from/file\nport: 1\napi-key: [0123, no]\nserved_model_name: 1.10\ndtype:\n"
        "enable-prefix-caching: False\nenforce-eager: yes\nenable-lora: false\n"
        "allowed-origins: ['http://a']\noverride-generation-config: {top_k: 5}\n"
    )
    args = parsed("--port", 2, "--config", path, "--no-enforce-eager")
    assert (args["model"], args["port"], args["dtype"]) == ("from/file", 2, "auto")
    assert (args["api_key"], args["served_model_name"]) == (["0123", "no"], ["1.10"])
    assert (args["enable_prefix_caching"], args["enforce_eager"]) == (False, False)
    assert args["allowed_origins"] == '["http://a"]'
    assert args["override_generation_config"] == '{"top_k": 5}'
    assert parsed("other", "--config", path)["model"] == "other"
    path.write_text("worker: [a:1, b:2]\n")
    assert parsed("--config", path, command="router")["worker"] == ["a:1", "b:2"]
    assert parsed("--config", path, "--worker", "c:3", command="router")["worker"] == ["c:3"]


@pytest.mark.parametrize(
    ("text", "tokens"), [("32k", 32000), ("32K", 32768), ("25.6k", 25600), ("-1", None)]
)
def test_lengths_are_spelled_as_in_vllm(text, tokens):
    assert parsed("m", "--max-model-len", text)["max_model_len"] == tokens


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tensor-paralel-size", 2], "Did you mean --tensor-parallel-size?"),
        (["--gpu_memory"], "Did you mean --gpu-memory-utilization?"),
        (["--api-kye=hunter2"], "no flag --api-kye. Did you mean --api-key?"),
        (["--api-kye", "hunter2"], "no flag --api-kye. Did you mean --api-key?"),
        (["--pipeline-parallel-size", 2], "is not supported: use --tensor-parallel-size"),
        (["--enable-lora"], "is not supported"),
        (["--gpu-memory-utilization", 90], "not a number from 0.01 to 1"),
        (["--gpus", "4xH1000"], "Cards known by name"),
        (["--gpus", "0x80GB"], "is not like 8x141GB"),
        (["--config", "nowhere.yaml"], "Cannot read nowhere.yaml"),
    ],
)
def test_a_wrong_flag_is_explained(capsys, words, cause):
    said = misuse(capsys, "plan", "m", *words)
    assert cause in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 1\nmax-model-length: 8", "line 2: there is no flag --max-model-length. Did you"),
        ("port: 1\n\nmax-num-seqs: many", "line 3: argument --max-num-seqs: 'many' is not a whole"),
        ("enforce-eager: maybe", "--enforce-eager takes true or false"),
        ("max-model-len: 8\nmax_model_len: 9", "line 2: --max-model-len is given twice"),
        ("port: [1, 2]", "--port takes a plain value"),
        ("api-key: 'hunter2\nport: 1", "is not valid YAML"),
        ("- port", "must hold lines such as"),
    ],
)
def test_a_wrong_config_file_is_explained(capsys, tmp_path, text, cause):
    (path := tmp_path / "config.yaml").write_text(text)
    said = misuse(capsys, "serve", "m", "--config", path)
    assert str(path) in said and cause in said
    assert "hunter2" not in said
