"""Starts that failed for users of other servers. Each ends in a few lines, with cause and fix."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support import broken, reports
from support.forks import forked
from support.launcher import forked_into, run_forked
from support.processes import ANY_PORTS, KVRELAY, Served, free_port
from support.quantize import GROUPED_SIZES, load_tensors, quantize, save_tensors
from support.shapes import save_shape
from support.tiny import save_model

SMALL = ["--kv-cache-tokens", 512]


@pytest.fixture
def run(tmp_path):
    """Gives a function that runs kvrelay with tmp_path/site before the installed packages."""

    def run(*words, **env):
        if not (tmp_path / "site").exists():  # No import is broken, so a fork will do.
            return run_forked(*words, env={"TMPDIR": str(tmp_path), **env})
        path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
        env = os.environ | {"TMPDIR": str(tmp_path), **env, "PYTHONPATH": path.rstrip(os.pathsep)}
        command = [*KVRELAY, *map(str, words)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=250)

    return run


@pytest.fixture
def failed_start(run, tmp_path):
    """Gives a function that expects a start to fail in a few lines, and returns them."""

    def failed_start(*words, command="serve", **env):
        log = tmp_path / "termination-log"
        log.touch()
        ports = ANY_PORTS if command == "serve" else []
        result = run(command, *words, *ports, KVRELAY_TERMINATION_LOG=str(log), **env)
        said = result.stdout + result.stderr
        assert result.returncode == 1, said
        assert len(said.splitlines()) <= 15 and "Traceback" not in said, said
        assert log.read_text().startswith("kvrelay: ") and said.endswith(log.read_text())
        return said

    return failed_start


@pytest.fixture
def doctor(run):
    """Gives a function that runs `kvrelay doctor`, and returns its findings by name."""

    def doctor(*words, **env):
        result = run("doctor", "--json", "--import-timeout", 200, *words, **env)
        report = json.loads(result.stdout)
        assert result.returncode == bool(report["problems"]) == (not report["ok"])
        return {
            check["name"]: f"{check['status']}: {check['detail']}" for check in report["checks"]
        }

    return doctor


def failures(findings):
    return [name for name, text in findings.items() if text.startswith("failed")]


def test_a_model_too_large_for_its_gpus_is_refused_with_the_size_that_fits(failed_start, tmp_path):
    scout = save_shape(tmp_path / "scout", "llama-4-scout")
    said = failed_start("--model", scout, *reports.SCOUT, **broken.two_gpus(tmp_path / "site"))
    assert "weights need 100.4 GiB a GPU, and 78.9 GiB are usable" in said
    assert "--tensor-parallel-size 4 fits on 4 x Pretend H100" in said
    assert "--disable-log-requests has no effect" in said


def test_a_model_meant_for_gpus_is_told_that_none_is_visible(failed_start, tmp_path):
    kimi = save_shape(tmp_path / "kimi", "kimi-k2-thinking-int4")
    said = failed_start(kimi, *reports.KIMI, CUDA_VISIBLE_DEVICES="")
    assert "no NVIDIA GPU is visible (CUDA_VISIBLE_DEVICES is '')" in said
    assert re.search(r"weights need 6\d\d\.\d GiB, and [\d.,]+ GiB are usable", said)


def test_a_mixed_checkpoint_is_served_and_a_damaged_one_is_refused(failed_start, tmp_path):
    sizes = GROUPED_SIZES | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    plain = save_model(tmp_path / "plain", "qwen3-next", **sizes)
    mixed, _ = quantize(plain, tmp_path, "w4a16", keep=lambda name: "shared_expert.down" in name)
    words = [*reports.QWEN_NEXT, "-tp", 1, "--max-model-len", 512, "--max-num-seqs", 4]
    expected = reports.planned(mixed, *words)["workers"]
    with Served(mixed, *words, launch=forked) as cluster:
        cluster.http.headers["Authorization"] = "Bearer K"
        body = {"prompt": "abc", "max_tokens": 3, "ignore_eos": True}
        assert cluster.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 6
        pools = {worker["role"]: worker["blocks"]["total"] for worker in cluster.workers()}
        assert pools == {role: sum(size["pages"]) for role, size in expected.items()}

    tensors = {
        name: tensor
        for name, tensor in load_tensors(mixed).items()
        if "shared_expert.down" not in name
    }
    said = failed_start(save_tensors(tmp_path / "damaged", tensors, mixed), *words)
    assert "*.mlp.shared_expert.down_proj.weight is missing (4 tensors in layers 0-3)" in said
    assert "Loading" not in said


def test_where_two_replicas_do_not_fit_serve_says_so_and_runs_one(tiny):
    """A test cannot shrink the host, so the supervisor is told of a small one."""
    small_host = forked_into(host_memory_bytes=800 << 20)
    with Served(tiny("llama"), *SMALL, launch=small_host) as cluster:
        assert "Two replicas do not fit, so serving is colocated" in cluster.process.output
        assert [worker["role"] for worker in cluster.workers()] == ["decode"]
        assert len(cluster.generate([5, 6]).ids) == 12


def test_a_missing_cuda_runtime_is_traced_to_its_package(failed_start, doctor, tiny, tmp_path):
    site = tmp_path / "site"
    major = broken.needing_cudart(site, "nixl_cu12", "nixl_cu13")
    broken.cuda_torch(site)
    said = failed_start(tiny("llama"), *reports.GLM, "--max-model-len", 512)
    findings = doctor()
    assert failures(findings) == ["nixl"]
    for text in (said, findings["nixl"]):
        assert f"libcudart.so.{major}: cannot open shared object file" in text
        assert re.search(rf"nixl-cu13 wants CUDA {major}, and torch \S+ has CUDA 12\.8", text)
        assert re.search(r"pip install .* nixl==(\S+) nixl-cu12==\1 nixl-cu13==\1", text)
    assert "Traceback" in Path(re.search(r"The full trace: (\S+)", said)[1]).read_text()


def test_broken_packages_that_are_not_needed_do_not_stop_a_start(tiny, tmp_path):
    for name in ("nixl", "nixl_ep", "nixl_ep_cu13", "torch", "triton"):
        broken.package(tmp_path, name, "import os\nos.abort()")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    words = [*SMALL, "--disaggregate", "always"]
    with Served(tiny("llama"), *words, env={"PYTHONPATH": path}) as cluster:
        cluster.generate([5] * 40)
        assert cluster.worker("decode")["transfer"]["bytes_received"]


@pytest.mark.parametrize(
    ("name", "command", "words"),
    [
        ("torch", "serve", ["--kernels", "reference"]),
        ("tokenizers", "serve", []),
        ("grpc", "decode", []),
    ],
)
def test_an_import_that_aborts_is_named(failed_start, tiny, tmp_path, name, command, words):
    broken.aborting(tmp_path / "site", name)
    said = failed_start(tiny("llama"), *SMALL, *words, command=command)
    assert f"Importing {name} failed: its process was killed by SIGABRT" in said
    assert said.count("SIGABRT") == 1 and "std::bad_alloc" in said
    assert f"the import of {tmp_path}/site/{name}/__init__.py" in said
    assert re.search(r"Memory was not short: it held at most [\d.]+ .iB, and [\d.,]+ GiB are", said)
    assert "pip install" in said


def test_an_import_that_hangs_is_named(failed_start, tiny, tmp_path):
    # This library is probed first, so a slow machine cannot fail a sound one before it.
    broken.package(tmp_path / "site", "pydantic_core", "import time\ntime.sleep(600)")
    said = failed_start(tiny("llama"), "--import-timeout", 1)
    assert "Importing pydantic_core failed: it hung for 1 s" in said
    assert "pydantic_core/__init__.py, line 2" in said


def test_doctor_passes_a_sound_environment_and_moves_real_bytes(doctor):
    findings = doctor()
    assert not failures(findings)
    assert re.match(r"ok: [\d.]+ GB/s over \w+/\w+; 48.0 MiB", findings["Transfer"])
    assert re.match(r"ok: cpu-", findings["CPU kernels"])
    assert re.match(r"ok: \d+\.\d+\.\d+ answers", findings["Redis"])


def test_doctor_goes_on_after_an_abort_and_keeps_secrets(doctor, tmp_path):
    site = tmp_path / "site"
    broken.aborting(site, "torch")
    broken.package(site, "triton", "import os\nraise OSError(os.environ['HF_TOKEN'])")
    stale = site / "nixl_cu13-0.9.0.dist-info"
    stale.mkdir()
    (stale / "METADATA").write_text("Name: nixl-cu13\nVersion: 0.9.0\n")
    findings = doctor(
        f"--redis-url=redis://:hunter1@127.0.0.1:{free_port()}",
        HF_TOKEN="hunter2-token",
        KVRELAY_API_KEY="hunter3",
        CUDA_VISIBLE_DEVICES="",
        UCX_TLS="tcp",
    )
    assert failures(findings) == ["torch", "Triton", "nixl", "Redis"]
    assert "SIGABRT" in findings["torch"] and "Memory was not short" in findings["torch"]
    assert "must have one version" in findings["nixl"] and "nixl-cu13 0.9.0" in findings["nixl"]
    assert "No GPU is visible" in findings["GPUs"]
    assert "over tcp/lo" in findings["Transfer"]
    assert "HF_TOKEN=(set)" in findings["Settings"] and "UCX_TLS=tcp" in findings["Settings"]
    assert "hunter" not in str(findings)


def test_doctor_fails_gpus_that_torch_cannot_use_and_a_transfer_that_cannot_start(doctor, tmp_path):
    broken.package(tmp_path / "site", "triton", "")
    findings = doctor(**broken.two_gpus(tmp_path / "site"), UCX_TLS="nonesuch")
    assert findings["Driver"].endswith("serves CUDA up to 12.8")
    assert findings["GPUs"] == "ok: 2 x Pretend H100 (sm_90, 79.6 GiB)"
    assert "built for CUDA 12.8, cannot use the GPUs" in findings["torch"]
    assert "failed: NIXL could not start" in findings["Transfer"]


def test_a_rank_that_crashes_while_loading_is_named_once(failed_start, tiny, tmp_path):
    source = (
        "import os, sys\n"
        "def abort_at_weights(event, args):\n"
        "    if args and str(args[0]).endswith('.safetensors'):\n"
        "        os.abort()\n"
        "if os.environ.get('RANK') == '1':\n"
        "    print('doomed', flush=True)\n"
        "    sys.addaudithook(abort_at_weights)\n"
    )
    broken.package(tmp_path / "site", "sitecustomize", source)
    said = failed_start(tiny("llama"), *SMALL, "-tp", 2, "--prefill-workers", 0)
    assert re.search(r"kvrelay: decode-0 failed: rank 1 \(pid \d+\) was killed by SIGABRT", said)
    assert said.count("SIGABRT") == 1 and "  doomed" in said
