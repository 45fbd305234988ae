"""Workers that name one arithmetic give the same bits, on any host and in any release."""

import hashlib
import json
import math
import platform

import numpy as np
import pytest

from kvrelay.engine.sampling.sampler import with_logprobs
from kvrelay.kernels.backend import rope_table
from kvrelay.models.rope import RopeConfig
from kvrelay.services.runtime.fingerprint import ARITHMETIC_REVISION
from support.forward import NATIVE_HERE, logits_at, open_model
from support.tiny import SHAPE, VARIANTS, VOCAB_SIZE

# Each is a variant, its dtype, and arguments for `open_model`. They have every kind of cache group.
CASES = [
    ("llama-3", "bfloat16", {}),
    ("llama-3", "float32", {"quantization": "int8"}),
    ("qwen3", "bfloat16", {"kv_dtype": "fp8", "quantization": "fp8"}),
    ("gemma3", "bfloat16", {"quantization": "bitsandbytes"}),
    ("gpt-oss", "bfloat16", {}),
    ("deepseek-v3.2", "bfloat16", {}),
    ("qwen3-next", "bfloat16", {}),
]
# Never change a revision's digests: raise the revision, and record the new ones.
DIGESTS = {
    1: {
        "cpu-avx512bf16": "8fb7c9cca3c78c21",
        "cpu-avx512": "39f4ee3db7be374e",
        "cpu-avx2": "3ccc0c8e5e08d572",
        "cpu-portable": "fffd0806ac879e41",
    }
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the digests are those of x86-64")
@pytest.mark.parametrize("kernels", NATIVE_HERE)
def test_pages_have_the_bits_that_were_recorded_for_this_revision(kernels, tmp_path):
    tokens = [position * 37 % VOCAB_SIZE for position in range(80)]
    digest = hashlib.sha256()
    for variant, dtype, options in CASES:
        model_type, fields = VARIANTS[variant]
        config = {"model_type": model_type} | SHAPE | fields
        (tmp_path / "config.json").write_text(json.dumps(config))
        backend = open_model(tmp_path, kernels, dtype, dummy=True, threads=1, **options)
        logits_at(backend, [tokens], [[79, 80]])
        for pool in backend.pools:
            digest.update(pool.memory.tobytes())
    assert digest.hexdigest()[:16] == DIGESTS[ARITHMETIC_REVISION][kernels]


# NumPy's float32 functions miss the nearest value at times, in ways that depend on the processor.


def test_ropes_table_holds_the_nearest_float32_of_each_cosine_and_sine():
    rope = RopeConfig().build(head_dim=16, max_position_embeddings=500)
    angles = np.outer(np.arange(500, dtype=np.float32), np.float32(rope.frequencies)).tolist()
    expected = [[list(map(math.cos, row)), list(map(math.sin, row))] for row in angles]
    assert np.array_equal(rope_table(rope, 500), np.float32(expected))


def test_a_logprob_is_the_nearest_float32():
    for logits in np.random.default_rng(0).random((200, 20), np.float32) * 20:
        total = math.fsum(map(math.exp, (logits - logits.max()).tolist()))
        assert with_logprobs(logits, logits.argmax(), 0).logprob == -np.float32(math.log(total))
