"""The disk tier serves an earlier release's pages unless ARITHMETIC_REVISION has been raised."""

import hashlib
import json

import pytest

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
        "cpu-avx512bf16": "30ad66ddc462e34e",
        "cpu-avx512": "97af652c74176d12",
        "cpu-avx2": "75751017a1257803",
        "cpu-portable": "accb8e00c5076745",
    }
}


# Without AVX2, NumPy's sines differ in their last bit, and so does RoPE's table.
@pytest.mark.skipif("cpu-avx2" not in NATIVE_HERE, reason="the digests need a processor with AVX2")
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
