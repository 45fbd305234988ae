"""The memory planner: its figures, its suggestions, and whether back ends allocate as planned."""

import re
import shlex

import pytest

from kvrelay.cli import flags
from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import RankOptions
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import open_backend
from kvrelay.kernels.cpu import sizes as cpu_sizes
from kvrelay.kernels.cuda import sizes as cuda_sizes
from kvrelay.launch.planning import notes, read_plan_inputs
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from kvrelay.preflight.memory.advice import suggestions
from kvrelay.preflight.memory.footprint import Footprints
from kvrelay.preflight.memory.hardware import Hardware, named_gpus
from kvrelay.preflight.memory.host import GIB, HostMemory, host_memory
from kvrelay.preflight.memory.plan import Planner
from kvrelay.preflight.memory.worker import size_worker
from support import reports
from support.forward import NATIVE_HERE
from support.quantize import FORMATS, GROUPED_SIZES, quantize
from support.reports import plan_output, planned
from support.shapes import save_shape
from support.tiny import FAMILIES, save_model

MAVERICK = ["--kv-cache-dtype", "fp8", "--download-dir", "unused"]
SUGGESTION = re.compile(r"(?:This command|(?P<flags>.*?)) fits(?: on (?P<gpus>\d+ x \w+))?")


@pytest.fixture
def shape(tmp_path):
    """Saves a published model's config.json, and returns its folder."""
    return lambda name, **changes: save_shape(tmp_path / name, name, **changes)


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """A tiny mixture of experts whose matrices have whole quantization groups."""
    sizes = GROUPED_SIZES | {"moe_intermediate_size": 96, "num_hidden_layers": 2}
    return save_model(tmp_path_factory.mktemp("grouped"), "qwen3-moe", mlp_only_layers=[0], **sizes)


def plan_on_cpu(folder, usable_gib, *args):
    model = describe_model(folder)
    parsed = flags.parse(["serve", str(folder), "--device", "cpu", *map(str, args)])
    planner = Planner(model, open_weights(model, dummy=True), None)
    hardware = Hardware(host=HostMemory(int(usable_gib * GIB)))
    return planner, planner.plan(read_plan_inputs(parsed, hardware))


# The parameters are as transformers' classes count them. KV is layers x heads x width x bytes.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args", "billions", "kv_bytes"),
    [
        ("qwen3-0.6b", ["--gpus", "1x24GB"], 0.60, 28 * 8 * 256 * 2),
        ("llama-3.1-8b", ["--gpus", "H100"], 8.03, 32 * 8 * 256 * 2),
        ("deepseek-v2-lite", ["--gpus", "16xA100", *reports.DEEPSEEK_ON_RAY], 15.71, 27 * 576 * 2),
        ("qwen3-next-80b-awq", ["--gpus", "4x24GB", *reports.QWEN_NEXT], 79.67, 12 * 2 * 512 * 2),
        ("llama-4-scout", ["--gpus", "4x80GB", *reports.SCOUT, "-tp", 4], 107.77, 48 * 8 * 256 * 2),
        ("glm-4.7-fp8", ["--gpus", "1xGH200", *reports.GLM], 352.80, 92 * 8 * 256 * 2),
        ("llama-4-maverick-fp8", ["--gpus", "8x80GB", "-tp", 8, *MAVERICK], 400.71, 48 * 8 * 256),
        ("kimi-k2-thinking-int4", ["--gpus", "8xH200", *reports.KIMI], 1026.41, 61 * 576 * 2),
    ],
)
def test_a_published_model_fits_where_it_is_known_to(shape, name, args, billions, kv_bytes):
    report = planned(shape(name), *args)
    assert report["fits"]
    assert report["parameters"] / 1e9 == pytest.approx(billions, abs=0.006)
    assert report["kv_bytes_per_token"] == kv_bytes
    assert report["needed_bytes"] <= report["usable_bytes"]
    assert report["colocated"]  # each is on the fewest GPUs that hold one replica
    assert report["workers"]["decode"]["full_requests"] >= 1
    assert not any("limits the context" in note for note in report["notes"])
    assert report["gpus_to_disaggregate"] == 2 * report["gpus"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args", "weight_gib", "first_fix"),
    [
        ("llama-4-scout", ["2x80GB", *reports.SCOUT], 100.4, "--tensor-parallel-size 4 fits on 4"),
        ("llama-4-maverick-fp8", ["4x96GB", "-tp", 4, *MAVERICK], 96.8, "--tensor-parallel-size 8"),
        ("llama-4-scout", ["4x80GB"], 200.7, "--tensor-parallel-size 4 fits,"),
        ("llama-3.1-8b", ["1x24GB", "--max-model-len", "128K"], 15.0, "--max-model-len"),
        ("llama-3.1-8b", ["1x24GB", "--kv-cache-tokens", "1m"], 15.0, "--kv-cache-tokens"),
        ("llama-3.1-8b", ["1x24GB", "--prefill-workers", 1], 15.0, "--prefill-workers 0"),
        ("llama-3.1-8b", ["H100", "--max-model-len", "200k"], 15.0, "--max-model-len 131072"),
        ("llama-3.1-8b", ["4xH100", "-tp", 3], 5.0, "--tensor-parallel-size 4"),
        ("llama-3.1-8b", ["2xH100", "-tp", 4], 3.7, "--tensor-parallel-size 2"),
    ],
)
def test_each_suggestion_fits_when_it_is_followed(shape, name, args, weight_gib, first_fix):
    command = [shape(name), "--gpus", *args]
    report = planned(*command)
    assert not report["fits"]
    assert report["weight_bytes_per_gpu"] / GIB == pytest.approx(weight_gib, abs=0.1)
    assert report["suggestions"][0].startswith(first_fix)
    for sentence in report["suggestions"]:
        match = SUGGESTION.match(sentence)
        change = shlex.split(match["flags"] or "")
        if match["gpus"]:
            change += ["--gpus", match["gpus"]]
        assert planned(*command, *change)["fits"]


def test_the_suggested_context_and_offload_are_the_closest_that_fit(shape):
    command = [shape("llama-3.1-8b"), "--gpus", "1x24GB", "--max-model-len", 131072]
    advice = " ".join(planned(*command)["suggestions"])
    longest = int(re.search(r"--max-model-len (\d+)", advice)[1])
    least = int(re.search(r"--cpu-offload-gb (\d+)", advice)[1])
    assert not planned(*command, "--max-model-len", longest + 1024)["fits"]
    assert not planned(*command, "--cpu-offload-gb", least - 1)["fits"]


def test_scout_quantized_while_loading_fits_on_two_gpus(shape):
    args = ["--quantization", "bitsandbytes", "--load-format", "bitsandbytes"]
    report = planned(shape("llama-4-scout"), "--gpus", "2x80GB", *reports.SCOUT, *args)
    # The embedding and the LM head stay in bfloat16. The other weights take 4 bits each, and a
    # float32 scale for every 64.
    tables = 2 * 202048 * 5120
    expected = (2 * tables + (report["parameters"] - tables) * (0.5 + 4 / 64)) / 2
    assert report["fits"]
    assert report["weight_bytes_per_gpu"] == pytest.approx(expected, rel=0.002)


def test_two_workers_split_one_gpu_and_each_has_its_own_of_two(shape):
    folder = shape("llama-3.1-8b")
    shared = planned(folder, "--gpus", "1xH100", "--prefill-workers", 1)
    apart = planned(folder, "--gpus", "2xH100")
    parts = ("weight_bytes", "working_bytes", "kv_bytes")
    taken = sum(worker[part] for worker in shared["workers"].values() for part in parts)
    assert 0.999 * 0.9 * 79.6 < taken / GIB <= 0.9 * 79.6
    assert len(shared["workers"]) == len(apart["workers"]) == 2
    assert apart["workers"]["decode"]["kv_bytes"] > 2 * shared["workers"]["decode"]["kv_bytes"]


def test_each_role_fills_its_own_gpus(shape):
    args = ["--gpus", "5xH100", "--decode-tensor-parallel-size", 4]
    prefill, decode = planned(shape("llama-3.1-8b"), *args)["workers"].values()
    assert (prefill["ranks"], decode["ranks"]) == (1, 4)
    assert decode["kv_cache_tokens"] > 4 * prefill["kv_cache_tokens"]
    assert decode["handoff_bytes"] == 131072 * 32 * 8 * 256 * 2


def test_a_handoff_carries_only_what_decode_still_needs(shape):
    args = ["--gpus", "8xH200", "-tp", 4, "--max-model-len", 20_000]
    scout = planned(shape("llama-4-scout"), *args)["workers"]["decode"]
    assert scout["handoff_bytes"] == (12 * 20_000 + 36 * (20_000 % 8192)) * 8 * 256 * 2
    gpt_oss = planned(shape("gpt-oss-120b"), *args)["workers"]["decode"]
    # The window has 128 tokens, and the margin before it 32.
    assert gpt_oss["handoff_bytes"] == 18 * (20_000 + 128 + 32) * 8 * 128 * 2
    hybrid = planned(shape("qwen3-next-80b-awq", num_experts=16), *args, "-tp", 1)
    state_bytes = 36 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert hybrid["state_bytes_per_request"] == state_bytes
    assert hybrid["workers"]["decode"]["handoff_bytes"] == state_bytes + 20_000 * 12 * 2 * 512 * 2


def test_ray_needs_a_gpu_for_every_rank_and_the_difference_from_vllm_is_noted(shape):
    report = planned(shape("deepseek-v2-lite"), "--gpus", "8xA100", *reports.DEEPSEEK_ON_RAY)
    assert report["problems"] == ["The parallel sizes need 16 GPUs, and there are only 8."]
    assert "vLLM shards them across all copies" in report["notes"][0]


def test_the_table_gives_the_numbers_and_the_verdict(shape):
    status, table = plan_output(
        shape("llama-4-scout"), "--gpus", "4xH100", *reports.SCOUT, "-tp", 4
    )
    assert status == 0
    assert re.search(r"Weights, a GPU +50\.2 GiB", table)
    assert re.search(r"Requests of 32,768 tokens +\d+", table)
    assert table.endswith("colocated. Disaggregation needs 8 such GPUs.\nIt fits.\n")


def test_a_failure_to_read_the_model_is_json_too(tmp_path):
    assert "has no config.json" in planned(tmp_path)["problems"][0]


def test_a_host_gets_modest_pools_then_smaller_ones_then_one_worker(shape):
    folder = shape("qwen3-0.6b")
    args = ["--max-model-len", 4096]
    _, roomy = plan_on_cpu(folder, 64, *args)
    _, tight = plan_on_cpu(folder, 4.6, *args)
    assert 0.99 * GIB < roomy.sizes["decode"].kv_bytes < 1.01 * GIB
    assert 4096 <= tight.sizes["decode"].kv_cache_tokens < roomy.sizes["decode"].kv_cache_tokens
    assert roomy.roles == tight.roles == ("prefill", "decode")

    planner, alone = plan_on_cpu(folder, 3, *args)
    assert alone.fits and alone.roles == ("decode",)
    assert re.match(r"Two replicas do not fit.* needs 4\.\d GiB of host", notes(planner, alone)[0])
    planner, refused = plan_on_cpu(folder, 3, *args, "--decode-workers", 1)
    assert "the weights of 2 workers need 2.2 GiB, and 3.0 GiB are usable" in refused.problems[0]
    assert suggestions(planner, refused)[0] == "--prefill-workers 0 fits."


def test_a_context_that_nobody_asked_for_is_shortened_and_that_is_noted(shape):
    planner, plan = plan_on_cpu(shape("qwen3-0.6b"), 5)
    assert plan.fits and not plan.colocated and 2048 < plan.context_tokens < 40960
    assert f"limits the context to {plan.context_tokens:,} of" in notes(planner, plan)[0]


def test_a_host_shortens_a_context_that_was_asked_for_as_a_last_resort(shape):
    planner, refused = plan_on_cpu(shape("qwen3-0.6b"), 3, "--max-model-len", 40960)
    settled = planner.settle(refused.inputs)
    assert not refused.fits and settled.fits and settled.context_tokens < 40960
    assert "limits the context" in " ".join(notes(planner, settled))


def test_each_gateway_process_takes_memory_of_the_host(shape):
    folder = shape("qwen3-0.6b")
    flags_of_one_worker = ["--prefill-workers", 0, "--kv-cache-tokens", 2048]
    _, with_one = plan_on_cpu(folder, 4, *flags_of_one_worker)
    _, with_many = plan_on_cpu(folder, 4, *flags_of_one_worker, "--api-server-count", 33)
    assert with_many.host_bytes - with_one.host_bytes == 4 * GIB
    assert with_one.fits
    assert not with_many.fits


def test_offloaded_weights_must_fit_the_host(shape):
    model = describe_model(shape("llama-3.1-8b"))
    planner = Planner(model, open_weights(model, dummy=True), None)
    parsed = flags.parse(["serve", "m", "--cpu-offload-gb", "10", "--prefill-workers", "0"])
    for host_gib, problems in ((16, []), (11, ["Not enough host memory"])):
        machine = Hardware(1, 16 * GIB, "small", HostMemory(host_gib * GIB))
        plan = planner.plan(read_plan_inputs(parsed, machine))
        assert [problem.partition(":")[0] for problem in plan.problems] == problems


def test_each_gpu_rank_that_moves_kv_takes_two_staging_buffers_of_the_host(shape):
    model = describe_model(shape("llama-3.1-8b"))
    planner = Planner(model, open_weights(model, dummy=True), None)

    def host_bytes(prefill_workers, decode_workers):
        counts = [f"--prefill-workers={prefill_workers}", f"--decode-workers={decode_workers}"]
        parsed = flags.parse(["serve", "m", "--tensor-parallel-size=2", *counts])
        machine = Hardware(4, 80 * GIB, "large", HostMemory(64 * GIB))
        return planner.plan(read_plan_inputs(parsed, machine)).host_bytes

    assert host_bytes(1, 1) == host_bytes(0, 2)
    one_more_worker = host_bytes(0, 3) - host_bytes(0, 2)
    assert host_bytes(0, 2) - host_bytes(0, 1) - one_more_worker == 2 * 2 * (256 << 20)


def assert_allocates_as_planned(folder, **options):
    """Compares the planned sizes of weights and pools with what a native back end allocates."""
    model = describe_model(folder)
    options = EngineOptions(kernels=NATIVE_HERE[0], **options)
    weights = open_weights(model, options.method)
    size = size_worker(model, options, weights)
    settings = Settings(options.storage_dtype, options.kv_dtype, size.pages, 64, 64, 1)
    backend = open_backend(options.kernels, Program(model.graph, model.layout, weights, settings))
    assert size.weight_bytes == pytest.approx(backend.weight_bytes, rel=0.02)
    assert size.cache_bytes == sum(pool.memory.nbytes for pool in backend.pools)


@pytest.mark.parametrize(
    "variant",
    sorted(
        {"llama-biased-tied", "mistral-window", "qwen2", "qwen3", "llama4-maverick", *FAMILIES}
        | {"gpt-oss", "gemma4-small", "glm5"}
    ),
)
def test_a_family_allocates_what_was_planned(tiny, variant):
    assert_allocates_as_planned(tiny(variant), max_num_seqs=2)
    assert_allocates_as_planned(
        tiny(variant), kv_cache_tokens=100, dtype="float32", kv_cache_dtype="fp8"
    )
    for method in ("int8", "fp8", "bitsandbytes"):
        assert_allocates_as_planned(tiny(variant), kv_cache_tokens=100, quantization=method)


@pytest.mark.parametrize("variant", ["gpt-oss", "gemma4-moe"])
def test_a_sketch_counts_the_vectors_of_every_expert(tiny, variant):
    model = describe_model(tiny(variant))
    weights = open_weights(model)
    footprints = Footprints(model, weights)
    assert footprints.parameters == model.graph.parameters
    for size, expert_parallel in ((1, False), (2, False), (2, True)):
        options = RankOptions(tensor_parallel_size=size, enable_expert_parallel=expert_parallel)
        graphs = [model.on_rank(Shard(rank, size, expert_parallel)).graph for rank in range(size)]
        largest = max(cpu_sizes.weight_bytes(each, weights.encoding, "bfloat16") for each in graphs)
        assert footprints.of(options, "native", "bfloat16").weight_bytes == largest


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_allocates_what_was_planned_on_every_rank(grouped, tmp_path, name):
    folder, _ = quantize(grouped, tmp_path, name, keep=lambda module: "experts.7." in module)
    assert_allocates_as_planned(folder, kv_cache_tokens=100)
    model = describe_model(folder)
    weights = open_weights(model)
    footprints = Footprints(model, weights)
    for size, expert_parallel in ((2, False), (6, False), (6, True)):
        options = RankOptions(tensor_parallel_size=size, enable_expert_parallel=expert_parallel)
        graphs = [model.on_rank(Shard(rank, size, expert_parallel)).graph for rank in range(size)]
        for backend, sizes in (("native", cpu_sizes), ("cuda", cuda_sizes)):
            largest = max(
                sizes.weight_bytes(graph, weights.encoding, "bfloat16") for graph in graphs
            )
            found = footprints.of(options, backend, "bfloat16")
            assert found.weight_bytes == largest


@pytest.mark.parametrize(
    ("text", "count", "gib"),
    [
        ("8x141GB", 8, 140.3),
        ("4xH100", 4, 79.6),
        ("2 \N{MULTIPLICATION SIGN} 80 gb", 2, 79.6),
        ("2xA100-40GB", 2, 39.8),
        ("rtx-4090", 1, 23.6),
        ("1x22.5GiB", 1, 22.5),
    ],
)
def test_gpus_go_by_their_advertised_names(text, count, gib):
    hardware = named_gpus(text)
    assert (hardware.gpus, round(hardware.gpu_bytes / GIB, 1)) == (count, gib)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {
                "pod/box/memory.max": "max",
                "pod/memory.max": 8 * GIB,
                "pod/memory.current": 6 * GIB,
                "pod/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
        ),
        (
            "3:cpu:/\n4:memory:/not/visible/from/inside",
            {
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.usage_in_bytes": 6 * GIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}",
            },
        ),
    ],
)
def test_a_cgroups_limit_counts_less_what_it_cannot_reclaim(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": membership, "proc/meminfo": f"MemAvailable:   {64 << 20} kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == (5 * GIB, 8 * GIB)
    (tmp_path / "proc/meminfo").write_text(f"MemAvailable:   {2 << 20} kB\n")
    assert host_memory(tmp_path) == (2 * GIB, None)
