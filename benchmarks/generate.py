"""Times transformers' `generate` for `compare`, and prints the figures as JSON.

Its arguments are the model's folder, the monotonic time at which it was started, and the workloads.
"""

import json
import sys
import time

import psutil
import torch
from transformers import AutoModelForCausalLM

from kvrelay.bench.workloads import TOKEN_IDS


def main(folder: str, began_s: str, *workloads: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def time_generate(streams: int, prompt_tokens: int, reply_tokens: int) -> float:
        ids = torch.randint(TOKEN_IDS.start, TOKEN_IDS.stop, (streams, prompt_tokens))
        sent_s = time.monotonic()
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=reply_tokens,
            max_new_tokens=reply_tokens,
        )
        return time.monotonic() - sent_s

    # A server gets the same two requests: one for its first token, and one to warm it up.
    time_generate(streams=1, prompt_tokens=8, reply_tokens=1)
    figures = {"server.start_s": time.monotonic() - float(began_s)}
    time_generate(streams=1, prompt_tokens=512, reply_tokens=8)

    if "single" in workloads:
        took_s = time_generate(streams=1, prompt_tokens=128, reply_tokens=128)
        figures["single.tokens_per_s"] = 128 / took_s
    if "batch" in workloads:
        # The workload has 32 requests, but a second static batch would take just as long.
        took_s = time_generate(streams=16, prompt_tokens=256, reply_tokens=128)
        figures["batch.tokens_per_s"] = 16 * 128 / took_s
    if "prefill" in workloads:
        took_s = time_generate(streams=1, prompt_tokens=2048, reply_tokens=1)
        figures["prefill.first_token_s"] = took_s
    figures["server.pss_gb"] = psutil.Process().memory_full_info().pss / 1e9
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
