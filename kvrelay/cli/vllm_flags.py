"""vLLM's flags that have no counterpart here. None is dropped in silence.

A flag that changes no reply is accepted, with a notice that says what is done instead. A flag
without which something else would be served than the user asked for is refused, with what to do.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Same:
    """The flag asks for what is done anyway, so nothing needs to be said."""


@dataclass(frozen=True)
class NoEffect:
    reason: str


@dataclass(frozen=True)
class Refused:
    advice: str


Verdict = Same | NoEffect | Refused


@dataclass(frozen=True)
class ByValue:
    """The flag is harmless with some values and not with others."""

    verdicts: Mapping[str, Verdict]
    otherwise: Verdict


@dataclass(frozen=True)
class ByKey:
    """The flag takes a JSON object. A key that is null, false or empty asks for nothing."""

    otherwise: NoEffect
    verdicts: Mapping[str, Verdict | ByValue] = field(default_factory=dict)


Rule = Verdict | ByValue | ByKey


def _only(*values: str, advice: str) -> ByValue:
    return ByValue(dict.fromkeys(values, Same()), Refused(advice))


_OWN_KERNELS = NoEffect("it picks one of vLLM's kernels")
_OWN_GRAPHS = NoEffect("the sizes of CUDA graphs are chosen automatically")
_NOT_COMPILED = NoEffect("nothing is compiled by torch")
_TEXT_ONLY = NoEffect("only text is served, and a request with an image is refused")
_NO_ACCESS_LOG = NoEffect("there is no access log")
_OWN_LOADER = NoEffect("it tunes vLLM's loader")
_OWN_SCHEDULER = NoEffect("it tunes vLLM's scheduler")
_STATIC_EXPERTS = NoEffect("each expert stays on the rank that loaded it")
_OWN_COLLECTIVES = NoEffect("it tunes how vLLM's ranks communicate")
_STATE_SNAPSHOTS = NoEffect("recurrent states are cached at positions of kvrelay's choosing")
_OWN_GRAMMARS = NoEffect("structured outputs always use llguidance")
_OWN_METRICS = NoEffect("/metrics always has all metrics")
_OWN_CHAT_FORMAT = NoEffect("the tokenizer and the chat format are picked from the model's files")

_MERGE_ADAPTER = Refused("merge the adapter into the weights")
_ONE_ROUTER = Refused("one router serves all copies. For several hosts, see docs/parallelism.md")
_SEVERAL_HOSTS = (
    "run `kvrelay decode` with it on each host, or use --distributed-executor-backend ray"
)
_FLOAT32_STATES = _only("auto", "float32", advice="recurrent states are float32. Leave it out")
_GENERATES = "only text generation is served"
_NO_PLUGINS = Refused("there are no plugins")
_INDEXER_KEYS = Refused("the indexer's keys have no type of their own. Leave it out")

# Each entry is a flag as --help would show it: its names, then what it takes. A flag that takes
# nothing also has a --no- form, which is accepted without a word unless it is listed itself.
VLLM_FLAGS: dict[str, Rule] = {
    # Kernels and compilation
    "--attention-backend NAME": _OWN_KERNELS,
    "--attention-config -ac JSON": ByKey(
        _OWN_KERNELS,
        {
            "use_non_causal": Refused("attention is causal"),
            "use_prefill_query_quantization": Refused("queries are not quantized. Leave it out"),
            "use_fp4_indexer_cache": _INDEXER_KEYS,
            "indexer_kv_dtype": ByValue({"auto": Same()}, _INDEXER_KEYS),
        },
    ),
    "--kernel-config JSON": _OWN_KERNELS,
    "--moe-backend NAME": _OWN_KERNELS,
    "--linear-backend NAME": _OWN_KERNELS,
    "--mamba-backend NAME": _OWN_KERNELS,
    "--gdn-prefill-backend NAME": _OWN_KERNELS,
    "--sparse-indexer-topk-backend NAME": _OWN_KERNELS,
    "--enable-flashinfer-autotune": _OWN_KERNELS,
    "--no-enable-flashinfer-autotune": _OWN_KERNELS,
    "--disable-cascade-attn": _OWN_KERNELS,
    "--performance-mode NAME": _OWN_KERNELS,
    "--compilation-config -cc JSON": _NOT_COMPILED,
    "--optimization-level N": _NOT_COMPILED,
    "-O JSON": _NOT_COMPILED,  # Besides a level, older versions of vLLM take -O.key here.
    "--max-cudagraph-capture-size N": _OWN_GRAPHS,
    "--cudagraph-capture-sizes N...": _OWN_GRAPHS,
    "--cuda-graph-sizes N...": _OWN_GRAPHS,
    "--max-seq-len-to-capture N": NoEffect("CUDA graphs serve every length"),
    "--additional-config JSON": NoEffect("it is for vLLM's kernels and hardware plugins"),
    # Images, audio and video
    "--language-model-only": NoEffect("only text is served anyway"),
    "--limit-mm-per-prompt JSON": _TEXT_ONLY,
    "--media-io-kwargs JSON": _TEXT_ONLY,
    "--mm-processor-kwargs JSON": _TEXT_ONLY,
    "--mm-processor-cache-gb N": _TEXT_ONLY,
    "--mm-processor-cache-type NAME": _TEXT_ONLY,
    "--mm-shm-cache-max-object-size-mb N": _TEXT_ONLY,
    "--disable-mm-preprocessor-cache": _TEXT_ONLY,
    "--mm-encoder-tp-mode NAME": _TEXT_ONLY,
    "--mm-encoder-attn-backend NAME": _TEXT_ONLY,
    "--mm-encoder-attn-dtype NAME": _TEXT_ONLY,
    "--disable-chunked-mm-input": _TEXT_ONLY,
    "--enable-mm-embeds": _TEXT_ONLY,
    "--interleave-mm-strings": _TEXT_ONLY,
    "--skip-mm-profiling": _TEXT_ONLY,
    "--video-pruning-rate N": _TEXT_ONLY,
    "--allowed-local-media-path NAME": _TEXT_ONLY,
    "--allowed-media-domains NAME...": _TEXT_ONLY,
    "--mm-encoder-only": Refused(_GENERATES),
    # The model and its files
    "--tokenizer-mode NAME": ByValue(
        {
            "auto": Same(),
            **dict.fromkeys(["hf", "slow", "mistral", "deepseek_v32"], _OWN_CHAT_FORMAT),
        },
        Refused("that chat format is not built in. Leave it out, and give --chat-template"),
    ),
    "--config-format NAME": ByValue(
        {"auto": Same(), "hf": Same(), "mistral": NoEffect("config.json is read, not params.json")},
        Refused("the model needs a config.json"),
    ),
    "--model-impl NAME": ByValue(
        {
            "auto": Same(),
            **dict.fromkeys(
                ["vllm", "transformers"], NoEffect("each family has one implementation")
            ),
        },
        Refused(_GENERATES),
    ),
    "--runner NAME": _only("auto", "generate", advice=_GENERATES),
    "--task NAME": _only("auto", "generate", advice=_GENERATES),
    "--convert NAME": _only("auto", "none", advice=_GENERATES),
    "--pooler-config JSON": Refused(_GENERATES),
    "--hf-config-path NAME": Refused("change the model's config.json with --hf-overrides"),
    "--rope-scaling JSON": Refused("set rope_scaling with --hf-overrides"),
    "--rope-theta N": Refused("set rope_theta with --hf-overrides"),
    "--disable-sliding-window": Refused("set --max-model-len to the window's size"),
    "--quantization-config JSON": Refused("use --quantization, or a quantized checkpoint"),
    "--code-revision NAME": Refused("use --tokenizer-revision: only a tokenizer's code is run"),
    "--hf-token TOKEN": Refused("set HF_TOKEN, or run `hf auth login`"),
    "--skip-tokenizer-init": Refused("leave it out. A prompt may be token ids all the same"),
    "--model-loader-extra-config JSON": _OWN_LOADER,
    "--safetensors-load-strategy NAME": _OWN_LOADER,
    "--max-parallel-loading-workers N": _OWN_LOADER,
    "--enable-ep-weight-filter": NoEffect("a rank always loads only its own experts"),
    "--use-tqdm-on-load": _OWN_LOADER,
    "--no-use-tqdm-on-load": _OWN_LOADER,
    "--ignore-patterns NAME...": NoEffect("only the files that are needed are downloaded"),
    "--enable-lora": _MERGE_ADAPTER,
    "--lora-modules NAME...": _MERGE_ADAPTER,
    "--max-loras N": _MERGE_ADAPTER,
    "--max-lora-rank N": _MERGE_ADAPTER,
    # The cache
    "--block-size N": ByValue({"16": Same()}, NoEffect("a page holds 16 tokens")),
    "--swap-space N": NoEffect("to keep KV in host memory, give --kv-offloading-size"),
    "--kv-offloading-backend NAME": ByValue(
        {"native": Same()},
        NoEffect("--kv-offloading-size and --kv-disk-cache use kvrelay's own tiers"),
    ),
    "--prefix-caching-hash-algo NAME": NoEffect("pages always have the same kind of hash"),
    "--disable-hybrid-kv-cache-manager": NoEffect("each kind of layer has a pool of its own"),
    "--mamba-cache-mode NAME": _STATE_SNAPSHOTS,
    "--mamba-block-size N": _STATE_SNAPSHOTS,
    "--mamba-cache-dtype NAME": _FLOAT32_STATES,
    "--mamba-ssm-cache-dtype NAME": _FLOAT32_STATES,
    "--num-gpu-blocks-override N": Refused("give the pool's size with --kv-cache-tokens"),
    "--calculate-kv-scales": Refused("use a checkpoint with KV scales, or leave it out for 1.0"),
    "--kv-transfer-config JSON": Refused(
        "to disaggregate, use --prefill-workers, or `kvrelay prefill` and `decode`. In place of an "
        "offloading or LMCache connector, use --kv-offloading-size GIB and --kv-disk-cache DIR"
    ),
    "--kv-events-config JSON": Refused("routers learn from Redis which worker has which pages"),
    # Scheduling and sampling
    "--enable-chunked-prefill": NoEffect("prompts are always chunked"),
    "--no-enable-chunked-prefill": NoEffect(
        "prompts are always chunked, by --max-num-batched-tokens"
    ),
    "--async-scheduling": NoEffect("on a GPU, scheduling overlaps with the step anyway"),
    "--no-async-scheduling": NoEffect("on a GPU, scheduling overlaps with the step"),
    "--long-prefill-token-threshold N": _OWN_SCHEDULER,
    "--max-num-partial-prefills N": _OWN_SCHEDULER,
    "--num-scheduler-steps N": _OWN_SCHEDULER,
    "--stream-interval N": NoEffect("tokens are sent as soon as they are ready"),
    "--scheduling-policy NAME": _only("fcfs", advice="requests have no priority"),
    "--seed N": NoEffect("a request without a seed of its own gets a random one"),
    "--logprobs-mode NAME": _only("raw_logprobs", advice="logprobs are always raw_logprobs"),
    "--logits-processors NAME...": _NO_PLUGINS,
    "--guided-decoding-backend NAME": _OWN_GRAMMARS,
    "--structured-outputs-config JSON": ByKey(
        _OWN_GRAMMARS,
        {
            "disable_any_whitespace": Refused("a reply's JSON may have whitespace. Leave it out"),
            "disable_additional_properties": NoEffect("an object gets only its listed keys anyway"),
            "enable_in_reasoning": Refused("a grammar begins after the reasoning. Leave it out"),
            "reasoning_parser_plugin": _NO_PLUGINS,
        },
    ),
    # Parallelism
    "--pipeline-parallel-size -pp N": _only("1", advice="use --tensor-parallel-size"),
    "--prefill-context-parallel-size -pcp N": _only(
        "1", advice="use --prefill-tensor-parallel-size"
    ),
    "--decode-context-parallel-size -dcp N": ByValue(
        {"1": Same()}, NoEffect("KV is sharded only by heads, so fewer tokens fit than in vLLM")
    ),
    "--disable-custom-all-reduce": NoEffect("there is no custom all-reduce"),
    "--all2all-backend NAME": _OWN_COLLECTIVES,
    "--enable-dbo": _OWN_COLLECTIVES,
    "--enable-eplb": _STATIC_EXPERTS,
    "--eplb-config JSON": _STATIC_EXPERTS,
    "--expert-placement-strategy NAME": _STATIC_EXPERTS,
    "--device-ids NAME": Refused("set CUDA_VISIBLE_DEVICES"),
    "--nnodes N": _only("1", advice=_SEVERAL_HOSTS),
    "--node-rank N": _only("0", advice=_SEVERAL_HOSTS),
    "--master-addr NAME": Refused(_SEVERAL_HOSTS),
    "--master-port N": Refused(_SEVERAL_HOSTS),
    "--headless": Refused("`kvrelay prefill` and `kvrelay decode` run a worker without the API"),
    "--data-parallel-size-local -dpl N": _ONE_ROUTER,
    "--data-parallel-rank -dpn N": _ONE_ROUTER,
    "--data-parallel-start-rank -dpr N": _ONE_ROUTER,
    "--data-parallel-address -dpa NAME": _ONE_ROUTER,
    "--data-parallel-rpc-port -dpp N": _ONE_ROUTER,
    "--data-parallel-hybrid-lb": _ONE_ROUTER,
    "--data-parallel-external-lb": _ONE_ROUTER,
    "--data-parallel-backend -dpb NAME": _only("mp", advice="use --distributed-executor-backend"),
    # Chats and the HTTP API
    "--chat-template-content-format NAME": _only(
        "auto", "string", advice="a template gets each message's content as one string"
    ),
    "--response-role NAME": _only("assistant", advice="a reply's role is assistant"),
    "--trust-request-chat-template": Refused("use --chat-template"),
    "--exclude-tools-when-tool-choice-none": Refused("leave the tools out of such requests"),
    "--tool-server NAME": Refused("no tool is run by the server. Have the client run them"),
    "--tool-parser-plugin NAME": Refused("use one of --tool-call-parser's formats"),
    "--reasoning-parser-plugin NAME": Refused("use one of --reasoning-parser's formats"),
    "--reasoning-config JSON": ByKey(
        NoEffect("it serves thinking_token_budget, which a request cannot set")
    ),
    "--enable-prompt-tokens-details": NoEffect("usage always has them"),
    "--enable-request-id-headers": NoEffect("responses always have X-Request-Id"),
    "--enable-force-include-usage": Refused("have clients set stream_options.include_usage"),
    "--enable-prompt-embeds": Refused("a prompt is text or token ids"),
    "--enable-sleep-mode": Refused("stop the workers to free their memory"),
    "--disable-fastapi-docs": NoEffect("there is no /docs"),
    "--uds NAME": Refused("use --host and --port"),
    "--ssl-ciphers NAME": Refused("end TLS at a proxy to choose them"),
    "--enable-ssl-refresh": Refused("restart to take a new certificate, or end TLS at a proxy"),
    "--middleware NAME...": Refused("put a proxy in front"),
    # Logs and metrics
    "--disable-log-requests": NoEffect("that is the default"),
    "--no-disable-log-requests": NoEffect("--enable-log-requests logs them"),
    "--disable-log-stats": NoEffect("no statistics are logged"),
    "--enable-log-outputs": NoEffect("replies are not logged"),
    "--max-log-len N": NoEffect("prompts are not logged"),
    "--disable-uvicorn-access-log": _NO_ACCESS_LOG,
    "--disable-access-log-for-endpoints NAME": _NO_ACCESS_LOG,
    "--uvicorn-log-level NAME": _NO_ACCESS_LOG,
    "--enable-server-load-tracking": _OWN_METRICS,
    "--kv-cache-metrics": _OWN_METRICS,
    "--enable-mfu-metrics": _OWN_METRICS,
}

_SAFETENSORS = NoEffect("the safetensors files are read by kvrelay's own loader")
_CONVERT = Refused("save the model as safetensors, with transformers' save_pretrained")
_PLAIN_FP8_CACHE = Refused("use fp8, which is E4M3")

# vLLM's values of flags that kvrelay has too, by field. A string is kvrelay's name for the same.
# A value that has no effect leaves the flag at its default.
VLLM_VALUES: dict[str, dict[str, str | NoEffect | Refused]] = {
    "load_format": {
        "hf": "auto",
        **dict.fromkeys(["fastsafetensors", "instanttensor", "runai_streamer"], _SAFETENSORS),
        "mistral": NoEffect("model*.safetensors is read, not consolidated*.safetensors"),
        **dict.fromkeys(
            ["pt", "npcache", "gguf", "tensorizer", "sharded_state", "runai_streamer_sharded"],
            _CONVERT,
        ),
    },
    "kv_cache_dtype": dict.fromkeys(["fp8_e5m2", "fp8_ds_mla", "fp8_inc"], _PLAIN_FP8_CACHE),
    "quantization": {
        "auto_awq": "awq",
        "auto_gptq": "gptq",
        "gpt_oss_mxfp4": "mxfp4",
        "experts_int8": Refused("int8 quantizes the experts, and the other layers too"),
        **dict.fromkeys(
            ["ascend", "quark", "inc", "torchao", "gguf"],
            Refused("that format is not read. See docs/quantization.md for those that are"),
        ),
    },
    "distributed_executor_backend": {"uni": NoEffect("each rank is a process of its own")},
}

# Flags that are short for one key of a flag that takes JSON.
KEY_SHORTHANDS = {
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
}
