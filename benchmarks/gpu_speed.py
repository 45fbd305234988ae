"""The `speed` part of `make gpu-check`: that of `kvrelay doctor --gpu`, and then transformers."""

import gc

import torch

from kvrelay.gpucheck.published import SHAPES
from kvrelay.gpucheck.roofline import median_seconds
from kvrelay.gpucheck.speed import SHAPE, measure_speed


def measure_transformers(device, ours):
    """Yields the name of each measurement, with transformers' seconds and ours."""
    import transformers  # If it is missing, kvrelay's own figures have still been reported.

    workload = ours.workload
    config = transformers.LlamaConfig(**SHAPES[SHAPE] | workload.config_changes)
    with device.torch_device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=device.dtype).eval()

    def time_generate(batch_size, prompt_tokens, reply_tokens):
        ids = torch.randint(
            config.vocab_size, (batch_size, prompt_tokens), device=device.torch_device
        )
        options = {
            "attention_mask": torch.ones_like(ids),
            "min_new_tokens": reply_tokens,
            "max_new_tokens": reply_tokens,
            "do_sample": False,
            "pad_token_id": 0,
        }
        return median_seconds(device, lambda: model.generate(ids, **options), repeats=1)

    def time_decode_step(batch_size):
        prefill_s = time_generate(batch_size, workload.context_tokens, reply_tokens=1)
        total_s = time_generate(batch_size, workload.context_tokens, 1 + workload.timed_steps)
        return (total_s - prefill_s) / workload.timed_steps

    yield "one stream", time_decode_step(1), ours.one_stream_s
    yield f"{workload.streams} streams", time_decode_step(workload.streams), ours.many_streams_s
    yield "the prompt", time_generate(1, workload.prompt_tokens, reply_tokens=1), ours.prompt_s


def measure(device, *, small):
    ours = yield from measure_speed(device, small=small)
    gc.collect()  # Only one copy of the model should be on the GPU at a time.
    for name, theirs_s, ours_s in measure_transformers(device, ours):
        yield f"transformers, {name}: {theirs_s * 1e3:.2f} ms, {theirs_s / ours_s:.2g} times ours"
