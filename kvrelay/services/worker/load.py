"""From a model's name to an engine that is ready to step."""

import logging
import os
import secrets
import socket
from dataclasses import dataclass

from kvrelay.config.api import TextOptions
from kvrelay.config.engine import EngineOptions
from kvrelay.config.speculation import read_ngram_config
from kvrelay.engine import fairness
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.sampling.masks import Masks
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.spec_decode.ngram import NgramConfig
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import StateGroup
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import NATIVE, REFERENCE, SLOW_PATH_NOTICE, TRITON, choose_kernels
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.kvtransfer.reshard import Heads, heads_of
from kvrelay.models.files import (
    REVISION_OF_A_FOLDER,
    commit_of,
    fetch_settings,
    fetch_weights,
    needs_download,
)
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.loader.scheme import scheme_while_loading
from kvrelay.models.registry import Model, describe_model
from kvrelay.preflight.memory.worker import size_worker
from kvrelay.proto.v1 import generation_pb2, worker_pb2
from kvrelay.services.runtime import fingerprint
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.worker.devices import open_runner
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.ranks.parts import Runners
from kvrelay.services.worker.text_files import describe_text, named, settings_digest
from kvrelay.text.tokenizer_files import read_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: Runners
    kernels: str
    description: worker_pb2.Description
    text_files: generation_pb2.TextFiles
    masks: Masks
    heads: list[Heads]


def load_engine(
    role: str,
    source: str,
    options: EngineOptions,
    text: TextOptions,
    reporter: Reporter,
    executor: Executor,
    *,
    shared_pools: bool = False,
) -> Engine:
    """On every rank. `shared_pools` puts each host pool in a memfd, to be mapped again."""
    kernels, shard = choose_kernels(options.kernels, options.device), executor.shard
    if kernels == REFERENCE:
        logger.warning(SLOW_PATH_NOTICE if options.kernels == "auto" else "Using the slow path.")
    if options.asks_for_float16 and options.storage_dtype != "float16":
        logger.warning("--dtype float16 runs as bfloat16 on the CPU.")
    folder = fetch_settings(source, options.download_dir, options.revision)
    commit = commit_of(source, folder)
    if options.revision and commit is None and options.revision != folder.name:
        logger.warning(REVISION_OF_A_FOLDER)
    if len(commits := sorted(set(filter(None, executor.gather(commit))))) > 1:
        raise StartError(
            f"The ranks fetched different commits of {source}: {', '.join(commits)}. "
            "Give them all one with --revision."
        )
    whole = describe_model(folder, options.config_overrides)
    model = whole.on_rank(shard)
    tokenizer = read_tokenizer(model.folder, source if options.trust_remote_code else None)
    info, text_files = describe_text(model, tokenizer, named(text, source))
    hosts = len(set(executor.gather(socket.gethostname())))
    if not options.dummy and needs_download(source, model.folder):
        declared = open_weights(model, options.method, dummy=True)
        size_worker(model, options, declared, hosts)  # or they are not worth fetching
        fetch_weights(source, model.folder)
    weights = open_weights(model, options.method, dummy=options.dummy)
    weights.progress = reporter.progress
    options = options.for_checkpoint(weights.dtype)
    identity = _identity(model, options, kernels, text_files.tokenizer_json)
    if options.kv_dtype == "fp8":
        identity["kv_scales"] = fingerprint.short_hash(weights.all_kv_scales().tobytes().hex())
    shared = identity | {  # or their collectives would not match
        "kernels": kernels,
        "expert_parallel": str(shard.expert_parallel),
        "enforce_eager": str(options.enforce_eager),
        "max_num_seqs": str(options.max_num_seqs),
    }
    for rank, theirs in enumerate(executor.gather(shared)):
        if differing := fingerprint.difference(shared, theirs):
            raise StartError(f"Ranks {shard.rank} and {rank} differ in {differing}.")
    memory = executor.gather(None if shard.rank else size_worker(model, options, weights, hosts))[0]
    assert memory

    step_tokens = executor.gather(min(options.step_tokens, memory.kv_cache_tokens))[0]
    settings = Settings(
        options.storage_dtype,
        options.kv_dtype,
        memory.pages,
        memory.context_tokens,
        step_tokens,
        len(os.sched_getaffinity(0)),
        shared_pools,
    )
    program = Program(model.graph, model.layout, weights, settings, executor.ranks)
    masks = Masks(text_files.tokenizer_json, model.config.vocab_size, info.eos_token_ids)
    runner = Runners(executor, open_runner(kernels, program, options, masks, executor.gpu))

    digest = sum(executor.gather(weights.digest_share(shard.rank, shard.size)))
    identity["weights"] = fingerprint.short_hash(str(digest))
    seed = fingerprint.key_seed(identity)
    cache = KvCache(model.layout.groups, memory.pages, seed, reuse=options.enable_prefix_caching)
    info.max_model_len, info.dtype = memory.context_tokens, options.storage_dtype
    description = worker_pb2.Description(
        id=executor.gather(f"{role}-{secrets.token_hex(6)}")[
            0
        ],  # names this incarnation, for NIXL too
        role=role,
        pid=os.getpid(),
        fingerprint=identity,
        model=info,
        cache_pages=cache.pools[0].total if options.enable_prefix_caching else 0,
        ranks=shard.size,
        settings_digest=settings_digest(info, text_files),
        arithmetic=_arithmetic(kernels, executor),
    )
    overlap_scheduling = runner.depth > 1
    lookup = _lookup(options, model) if role == "decode" else None
    scheduler = Scheduler(
        cache,
        options.max_num_seqs,
        step_tokens,
        overlap_scheduling=overlap_scheduling,
        lookup=lookup,
        least_share=fairness.GPU_SHARE if kernels == TRITON else fairness.CPU_SHARE,
    )
    heads = heads_of(whole.layout, options.kv_dtype)
    return Engine(scheduler, runner, kernels, description, text_files, masks, heads)


def _identity(model: Model, options: EngineOptions, kernels: str, tokenizer: str) -> dict[str, str]:
    """The fingerprint, but for the weights."""
    scheme = scheme_while_loading(model.scheme, options.method) or model.scheme
    return {
        "protocol": fingerprint.PROTOCOL_VERSION,
        "quantization": scheme.method if scheme else "none",
        "tokenizer": fingerprint.short_hash(tokenizer),
        "config": fingerprint.short_hash(model.config.model_dump_json(exclude={"rope_parameters"})),
        "rope": model.config.rope_parameters.model_dump_json(exclude_defaults=True),
        "dtype": options.storage_dtype,
        "kv_cache_dtype": options.kv_dtype,
        "page_layout": "cpu-packed" if kernels in NATIVE else "plain",
    }


def _arithmetic(kernels: str, executor: Executor) -> str:
    """Names all that decides a token's bits, beside the model itself."""
    facts = [kernels]
    if kernels == TRITON:
        facts.append(visible_gpus()[executor.gpu].name)
    if executor.shard.size > 1:
        facts.append(f"{executor.shard.size} ranks")
        if executor.shard.expert_parallel:
            facts.append("expert parallel")
    return ", ".join(facts)


def _lookup(options: EngineOptions, model: Model) -> NgramConfig | None:
    if options.speculative_config is None:
        return None
    if any(isinstance(group, StateGroup) for group in model.layout.groups):
        logger.warning(
            "--speculative-config is off: a recurrent state cannot forget a wrong guess."
        )
        return None
    return read_ngram_config(options.speculative_config)
