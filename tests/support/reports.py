"""Five command lines that failed for users of vLLM, and a way to ask `kvrelay plan`."""

import json
import shlex
from contextlib import redirect_stdout
from io import StringIO

import pytest

from kvrelay.cli import flags
from kvrelay.cli.plan import plan

SCOUT = shlex.split(
    "--api-key K --tensor-parallel-size 2 --dtype bfloat16 --port 8000 --max-model-len 32768 "
    "--max-num-batched-tokens 32768 --max-num-seqs 16 --gpu-memory-utilization 0.99 "
    "--served-model-name N --trust-remote-code --disable-log-requests --enable-chunked-prefill "
    "--enable-prefix-caching"
)
QWEN_NEXT = shlex.split(
    "--gpu-memory-utilization 0.80 --dtype float16 --tensor-parallel-size 4 --max-model-len 131072 "
    "--max-seq-len-to-capture 131072 --api-key K --reasoning-parser deepseek_r1 "
    "--enable-auto-tool-choice --tool-call-parser hermes"
)
GLM = shlex.split(
    "--api-server-count 8 --tool-call-parser glm47 --reasoning-parser glm45 --max-model-len 202752 "
    "--gpu-memory-utilization 0.925 --offload-backend uva --cpu-offload-gb 384 "
    "--max-num-batched-tokens 8192 --max-num-seqs 32"
)
KIMI = shlex.split(
    "--tensor-parallel-size 8 --max-model-len 262144 --max-num-batched-tokens 32768 "
    "--max-num-seqs 100 --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --trust-remote-code"
)
DEEPSEEK_ON_RAY = shlex.split(
    "--distributed-executor-backend ray --tensor-parallel-size 8 --data-parallel-size 2 "
    "--enable-expert-parallel --max-model-len 512 --enforce-eager"
)


def plan_output(*args):
    """Runs `kvrelay plan` in this process, and returns its exit status and what it printed."""
    with redirect_stdout(StringIO()) as output, pytest.raises(SystemExit) as ended:
        plan(flags.parse(["plan", *map(str, args)]))
    return ended.value.code, output.getvalue()


def planned(*args):
    """Returns the report of `kvrelay plan --json`."""
    status, output = plan_output(*args, "--json")
    report = json.loads(output)
    assert status == (0 if report["fits"] else 1)
    assert report["fits"] == (not report["problems"])
    return report
