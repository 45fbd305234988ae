"""How the command line, --config and the environment become a config, and reach a child."""

import pytest
from pydantic import ValidationError

from kvrelay.cli import flags
from kvrelay.config import commands
from kvrelay.config.engine import EngineOptions
from kvrelay.launch.spawn import service_command
from support import reports


def parsed(*words, command="serve"):
    return flags.parse([command, *map(str, words)])


def misuse(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        flags.parse(list(map(str, words)))
    assert ended.value.code == 2
    said = capsys.readouterr().err
    assert len(said.splitlines()) == 2
    return said


def as_yaml(words):
    lines = []
    for entry in " ".join(words).removeprefix("--").split(" --"):
        name, _, value = entry.partition(" ")
        lines.append(f"{name}: {value or 'true'}\n")
    return "".join(lines)


def with_underscores(word):
    return "--" + word[2:].replace("-", "_") if word.startswith("--") else word


def as_child_reads_it(config, monkeypatch):
    for variable, value in config.secret_environment().items():
        monkeypatch.setenv(variable, value)
    return flags.parse(service_command(config, launcher=[]))


@pytest.mark.parametrize(
    "words", [reports.SCOUT, reports.QWEN_NEXT, reports.GLM, reports.KIMI, reports.DEEPSEEK_ON_RAY]
)
def test_a_vllm_line_means_the_same_with_underscores_and_from_a_file(tmp_path, words):
    expected = parsed("org/my_model", *words)
    assert str(expected.max_model_len) == words[words.index("--max-model-len") + 1]
    underscored = [with_underscores(word) for word in words]
    assert parsed("--model=org/my_model", *underscored) == expected
    path = tmp_path / "config.yaml"
    for text in (as_yaml(words), as_yaml(underscored)):
        for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
            path.write_text(text, encoding=encoding, newline=newline)
            assert parsed("org/my_model", "--config", path) == expected


def test_a_flag_without_effect_says_so_once(capsys):
    parsed("--swap-space", 4, "m", *reports.QWEN_NEXT, "--swap_space=8")
    notices = capsys.readouterr().err.splitlines()
    assert [line.partition(" has no effect here: ")[0] for line in notices] == [
        "--swap-space",
        "--max-seq-len-to-capture",
    ]


def test_flags_for_a_gpu_are_said_to_have_no_effect_on_the_cpu(tiny):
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
    config = parsed("--port", 2, "--config", path, "--no-enforce-eager")
    assert (config.model, config.port, config.dtype) == ("from/file", 2, "auto")
    assert (config.api_key, config.served_model_name) == (("0123", "no"), ("1.10",))
    assert (config.enable_prefix_caching, config.enforce_eager) == (False, False)
    assert config.allowed_origins == '["http://a"]'
    assert config.override_generation_config == '{"top_k": 5}'
    assert parsed("other", "--config", path).model == "other"
    path.write_text("worker: [a:1, b:2]\n")
    assert parsed("--config", path, command="router").worker == ("a:1", "b:2")
    assert parsed("--config", path, "--worker", "c:3", command="router").worker == ("c:3",)


@pytest.mark.parametrize(
    ("text", "tokens"), [("32k", 32000), ("32K", 32768), ("25.6k", 25600), ("-1", None)]
)
def test_lengths_are_spelled_as_in_vllm(text, tokens):
    assert parsed("m", "--max-model-len", text).max_model_len == tokens


@pytest.mark.parametrize(
    ("text", "size"), [("10000000000", 10**10), ("20G", 20 << 30), ("1.5g", 1_500_000_000)]
)
def test_the_size_of_the_pools_is_spelled_as_in_vllm(text, size):
    assert parsed("m", "--kv-cache-memory-bytes", text).kv_cache_memory_bytes == size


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
        (["--gpu-memory-utilization", "nan"], "'nan' is not a number from 0.01 to 1"),
        (["--max-model-len", "0.001k"], "'0.001k' is not a whole number in 2..2147483647"),
        (["--kv-cache-memory-bytes", "2GB"], "'2GB' is not a whole number"),
        (["--kv-cache-memory-bytes", "2G", "--kv-cache-tokens", 64], "give either"),
        (["--hf-overrides", "[]"], "argument --hf-overrides: '[]' is not JSON like"),
        (["--dtype", "int4"], "invalid choice: 'int4'"),
        (["--model", "other"], "name one model"),
        (["--gpus", "H100", "--device", "cpu"], "contradict each other"),
        (["--gpus", "4xH1000"], "known by name"),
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
    path = tmp_path / "config.yaml"
    path.write_text(text)
    said = misuse(capsys, "serve", "m", "--config", path)
    assert str(path) in said and cause in said
    assert "hunter2" not in said


def test_a_config_file_in_another_encoding_is_refused_by_name(capsys, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("served-model-name: café\n", encoding="latin-1")
    assert f"{path} is not UTF-8 text" in misuse(capsys, "serve", "m", "--config", path)


@pytest.mark.parametrize("command", flags.COMMANDS)
def test_every_command_has_help(capsys, command):
    with pytest.raises(SystemExit) as ended:
        flags.parse([command, "--help"])
    assert ended.value.code == 0
    assert flags.COMMANDS[command].summary in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "service",
    [commands.PrefillConfig, commands.DecodeConfig, commands.RouterConfig, commands.GatewayConfig],
)
def test_serve_takes_every_flag_of_a_service_but_those_that_join_services(service):
    set_by_serve = {"advertise_host", "worker", "router"}
    for_several_hosts = {"nnodes", "node_rank", "master_addr", "master_port"}
    missing = service.field_names() - commands.ServeConfig.field_names()
    assert missing <= set_by_serve | for_several_hosts


def test_a_child_gets_the_same_config(monkeypatch):
    words = ["/models/caf\udce9", "--max-model-len=32K", "--no-fence", "--hf-overrides", '{"a": 1}']
    words += ["--served-model-name", "a", "b c", "--chat-template=-{{ 'é' }}\n"]
    config = parsed(*words, command="decode")
    assert as_child_reads_it(config, monkeypatch) == config


def test_secrets_reach_a_child_without_being_shown(monkeypatch):
    words = ["--api-key", "hunter2", "hunter3", "--cluster-token", "hunter4"]
    config = parsed(*words, "--redis-url", "redis://:hunter5@127.0.0.1", command="router")
    assert "hunter" not in f"{config} {config!r} {service_command(config)}"
    assert as_child_reads_it(config, monkeypatch) == config
    with pytest.raises(ValidationError) as raised:
        config.extract(commands.GatewayConfig, router=["127.0.0.1:1"])
    assert "hunter" not in str(raised.value)


def test_a_child_takes_no_secret_that_it_merely_inherits(monkeypatch):
    config = parsed("--worker", "127.0.0.1:1", command="router")
    monkeypatch.setenv("KVRELAY_REDIS_URL", "redis://127.0.0.1")
    assert as_child_reads_it(config, monkeypatch).redis_url is None


def test_a_flag_wins_over_our_variable_and_ours_over_vllms(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "vllm\n")
    assert parsed("m").api_key == ("vllm",)
    monkeypatch.setenv("KVRELAY_API_KEY", "first\nsecond")
    assert parsed("m").api_key == ("first", "second")
    assert parsed(command="status").auth_headers == {b"authorization": b"Bearer first"}
    assert parsed("m", "--api-key", "flag").api_key == ("flag",)


def test_a_gateway_with_a_router_ignores_redis_in_the_environment(monkeypatch):
    monkeypatch.setenv("KVRELAY_REDIS_URL", "redis://127.0.0.1")
    assert parsed(command="gateway").redis_url == "redis://127.0.0.1"
    assert parsed("--router", "127.0.0.1:1", command="gateway").redis_url is None


def test_a_change_to_a_field_that_does_not_exist_is_refused():
    with pytest.raises(TypeError, match="max_model_length"):
        EngineOptions().with_changes(max_model_length=8)
