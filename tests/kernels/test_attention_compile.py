"""What the attention kernels' machine code shows about their speed and their bits.

KVRELAY_COMPILE_ALL=1 adds every architecture, and every kind of attention and of cache.
"""

import re
from collections import defaultdict

import pytest

from kvrelay.models.registry import describe_model
from support.cubins import COMPILE_ALL, assert_fit, compile_model
from support.shapes import save_shape

pytestmark = pytest.mark.triton

SOFTMAX_KERNELS = ("_attend_prefills", "_attend_expanded", "_attend_decodes")
KERNELS = (*SOFTMAX_KERNELS, "_merge_splits", "_gather_latents", "_matmul_by_head")
SHAPES = (
    "llama-3.1-8b",
    "llama-4-scout",
    "deepseek-v2-lite",
    "qwen3-next-80b-awq",
    "gpt-oss-120b",
    "gemma-4-26b-a4b",
    "glm-5.2-fp8",
)
# Each is a shape, an architecture, a dtype, and the cache's dtype.
BUILDS = [("llama-3.1-8b", 90, "bfloat16", None)]
if COMPILE_ALL:
    BUILDS = [
        (name, arch, dtype, kv_dtype)
        for arch in (80, 89, 90, 100)
        for name in SHAPES
        for dtype, kv_dtype in (("bfloat16", None), ("float16", "fp8"))
    ]
INDEXER_KERNELS = ("rope_and_cache_index_keys", "score_prompts", "score_replies", "_pick_best")
ROUNDING_OPCODES = ("FADD", "FMUL", "FFMA")
SUM_OF_A_TILE = re.compile(
    r"arith\.addf.*\n.*tt\.reduce\.return.*\n.*\(tensor<\d+x\d+xf32, (#\w+)>"
)


def attention_cubins(folder, name, arch, dtype, *, layers=6, only=KERNELS, **options):
    model = describe_model(save_shape(folder, name, num_hidden_layers=layers))
    return compile_model(model, arch, dtype, only=only, **options)


def row_sum_orders(cubin):
    """Returns how each softmax in a kernel shares a row's keys among registers, lanes and warps."""
    orders = set()
    for name in SUM_OF_A_TILE.findall(cubin.ttgir):
        layout = re.search(rf"^{name} = (.*)$", cubin.ttgir, re.MULTILINE)[1]
        # The number of warps side by side along the rows has no part in a row's sum.
        orders.add(re.sub(r"warpsPerCTA = \[\d+,", "", layout))
    return orders


@pytest.mark.slow
def test_prefill_attention_takes_at_most_9_instructions_a_score(tmp_path):
    cubins = attention_cubins(tmp_path, "llama-3.1-8b", 90, "bfloat16")
    [cubin] = [cubin for cubin in cubins if cubin.name == "_attend_prefills"]
    scores = cubin.constants["QUERY_BLOCK"] * cubin.constants["KEY_BLOCK"]
    assert cubin.hot_loop.instructions_per(scores) <= 9
    assert cubin.hot_loop.unpipelined_loads == 0


@pytest.mark.slow
def test_sparse_attention_fits_and_fetches_its_keys_ahead(tmp_path):
    kernels = (*INDEXER_KERNELS, "_attend_decodes")
    cubins = attention_cubins(tmp_path, "deepseek-v3.2", 90, "bfloat16", layers=1, only=kernels)
    assert_fit(cubins, arch=90)
    by_name = {cubin.name: cubin for cubin in cubins}
    assert by_name.keys() == set(kernels)
    assert by_name["score_prompts"].uses_wgmma
    assert by_name["score_replies"].hot_loop.unpipelined_loads == 0
    assert by_name["_attend_decodes"].hot_loop.unpipelined_loads == 0


@pytest.mark.slow
def test_heads_of_512_fit(tmp_path):
    cubins = attention_cubins(tmp_path, "gemma-4-26b-a4b", 90, "bfloat16", only=SOFTMAX_KERNELS)
    assert_fit(cubins, arch=90)
    assert {cubin.constants["DIM"] for cubin in cubins} == {256, 512}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arch", "dtype", "kv_dtype"), BUILDS, ids=str)
def test_every_tile_fits_and_rounds_alike(tmp_path, name, arch, dtype, kv_dtype):
    cubins = attention_cubins(tmp_path, name, arch, dtype, kv_dtype=kv_dtype, every_candidate=True)
    assert_fit(cubins, arch)

    by_layer = defaultdict(list)
    for cubin in cubins:
        if cubin.name in SOFTMAX_KERNELS:
            reach = cubin.constants.get("WINDOW"), cubin.constants.get("CHUNK")
            by_layer[cubin.name, reach].append(cubin)
    assert by_layer
    for candidates in by_layer.values():
        assert len(candidates) > 1
        assert len({cubin.constants["KEY_BLOCK"] for cubin in candidates}) == 1
        assert len({order for cubin in candidates for order in row_sum_orders(cubin)}) == 1
        # The loops with masks, and those without, neither fuse nor split any other operation.
        loops = [loop for cubin in candidates for loop in cubin.hot_loops]
        assert len({loop.tensor_core_opcodes for loop in loops}) == 1
        assert len({tuple(loop.mix[name] for name in ROUNDING_OPCODES) for loop in loops}) == 1
