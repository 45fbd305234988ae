"""Goes from a model's name to an engine that is ready to step. Every rank does this together."""

import logging
import os
import platform
import secrets
import socket
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from kvrelay.config.api import TextOptions
from kvrelay.config.engine import EngineOptions
from kvrelay.config.speculation import read_ngram_config
from kvrelay.engine import fairness
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.queue_policy import QueuePolicy, ShortestPromptFirst
from kvrelay.engine.sampling.masks import Masks
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.spec_decode.ngram import NgramProposer
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import PROMPT_CHUNK_TOKENS, StateGroup
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import (
    INTERPRETER,
    NATIVE,
    REFERENCE,
    SLOW_PATH_NOTICE,
    TRITON,
    choose_kernels,
)
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.kvtransfer.reshard import Heads, heads_of
from kvrelay.models.files import (
    REVISION_OF_A_FOLDER,
    commit_of,
    fetch_settings,
    fetch_weights,
    needs_download,
)
from kvrelay.models.loader.canonical import config_text, rope_text
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.loader.scheme import scheme_while_loading
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model, describe_model
from kvrelay.preflight.memory.worker import size_worker
from kvrelay.proto.v1 import generation_pb2, worker_pb2
from kvrelay.services.runtime import fingerprint
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.worker.devices import open_runner
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.ranks.runners import Runners
from kvrelay.services.worker.ranks.tier_io import TierIo, open_tier_io
from kvrelay.services.worker.text_files import describe_text, named, settings_digest
from kvrelay.services.worker.tokenizer_source import find_tokenizer, tokenizer_takes_revision

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    """A loaded model, and what its worker tells routers about it."""

    scheduler: Scheduler
    runner: Runners
    masks: Masks
    kernels: str
    heads: list[Heads]  # These are the whole model's, for each cache group.
    description: worker_pb2.Description
    text_files: generation_pb2.TextFiles
    tier_io: TierIo | None  # There is one if the worker has a host tier or a disk tier.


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
    """`shared_pools` puts each host pool in a memfd, so that it can be mapped for each writer."""
    shard = executor.shard
    kernels = _choose_kernels(options)
    folder = _fetch_settings(source, options, executor)
    whole_model = describe_model(folder, options.config_overrides, options.max_model_len)
    model = whole_model.on_rank(shard)
    # The length that the user gave may shape the model's RoPE. The one that fits must not.
    options = options.with_changes(max_model_len=options.fitted_context or options.max_model_len)
    if model.family.overflows_float16:
        options = options.without_float16()

    tokenizer = find_tokenizer(source, folder, options)
    for note in tokenizer.notes(options):
        logger.warning(note)
    tokenizer_json = tokenizer.read(trust_remote_code=options.trust_remote_code)
    model_info, text_files = describe_text(
        model, tokenizer_json, named(text, source), tokenizer_folder=tokenizer.folder
    )

    num_hosts = len(set(executor.gather(socket.gethostname())))
    weights = _open_weights(source, model, options, num_hosts)
    weights.progress = reporter.loading_progress
    options = options.for_checkpoint(weights.dtype)
    options.check_kv_cache_dtype()
    identity = _identity(model, options, kernels, weights, tokenizer_json)
    _check_ranks_agree(identity, options, kernels, executor)

    if kernels in (TRITON, INTERPRETER) and _has_recurrent_state(model):
        options = with_room_for_a_prompt_chunk(options)
    settings = _plan_memory(model, options, weights, executor, num_hosts, shared_pools)
    program = Program(model.graph, model.layout, weights, settings, executor.collectives)
    masks = Masks(tokenizer_json, model.config.vocab_size, model_info.eos_token_ids)
    proposer = _proposer(options, model) if role == "decode" else None
    own_runner = open_runner(
        kernels,
        program,
        options,
        masks,
        proposer=proposer,
        gpu=executor.gpu,
        on_tuning_progress=reporter.tuning_progress,
    )
    runner = Runners(executor, own_runner)

    # The weights are hashed only now, when loading has brought them into the page cache.
    digest = sum(executor.gather(weights.digest_share(shard.rank, shard.size)))
    identity["weights"] = fingerprint.short_hash(str(digest))
    cache = KvCache(
        model.layout.groups,
        settings.pages,
        fingerprint.block_hash_seed(identity),
        prefix_caching=options.enable_prefix_caching,
        separates_replies=own_runner.backend.separates_replies,
    )
    scheduler = Scheduler(
        cache,
        max_sequences=options.max_num_seqs,
        max_step_tokens=settings.max_tokens,
        queue_policy=ShortestPromptFirst() if role == "prefill" else QueuePolicy(),
        overlap_scheduling=runner.max_steps_in_flight > 1,
        max_draft_tokens=own_runner.max_draft_tokens,
        least_share=fairness.GPU_SHARE if kernels == TRITON else fairness.CPU_SHARE,
    )

    arithmetic = _arithmetic(kernels, executor)
    is_exact = all(executor.gather(own_runner.backend.is_exact))
    page_identity = {
        "model": fingerprint.block_hash_seed(identity).hex(),
        "arithmetic": arithmetic,
        "exact": str(is_exact),  # An exact worker must not serve what an inexact one has left.
    }
    tier_io = open_tier_io(options, kernels, own_runner, executor, page_identity)

    model_info.max_model_len = settings.max_positions
    model_info.dtype = options.storage_dtype
    description = worker_pb2.Description(
        # Each incarnation has a new id, because NIXL refuses a restarted peer under its old name.
        id=executor.gather(f"{role}-{secrets.token_hex(6)}")[0],
        role=role,
        pid=os.getpid(),
        fingerprint=identity,
        model=model_info,
        cache_pages=cache.pools[0].total if options.enable_prefix_caching else 0,
        ranks=shard.size,
        settings_digest=settings_digest(model_info, text_files),
        tier_pages=tier_io.sizes.first_group_pages if tier_io else 0,
        arithmetic=arithmetic,
        exact=is_exact,
    )
    return Engine(
        scheduler=scheduler,
        runner=runner,
        masks=masks,
        kernels=kernels,
        heads=heads_of(whole_model.layout, options.kv_dtype),
        description=description,
        text_files=text_files,
        tier_io=tier_io,
    )


def _choose_kernels(options: EngineOptions) -> str:
    kernels = choose_kernels(options.kernels, options.device)
    if kernels == REFERENCE:
        logger.warning(SLOW_PATH_NOTICE if options.kernels == "auto" else "Using the slow path.")
    if options.asks_for_float16 and options.storage_dtype != "float16":
        logger.warning("--dtype float16 runs as bfloat16 on the CPU.")
    return kernels


def _fetch_settings(source: str, options: EngineOptions, executor: Executor) -> Path:
    """Returns the model's folder, which may not have the weights yet."""
    folder = fetch_settings(source, options.download_dir, options.revision)
    commit = commit_of(source, folder)
    names_another_commit = options.revision and commit is None and options.revision != folder.name
    if names_another_commit and not tokenizer_takes_revision(options):
        logger.warning(REVISION_OF_A_FOLDER)
    commits = sorted({each for each in executor.gather(commit) if each})
    if len(commits) > 1:
        raise StartError(
            f"The ranks fetched different commits of {source}: {', '.join(commits)}. "
            "Give them all one with --revision."
        )
    return folder


def _open_weights(
    source: str, model: Model, options: EngineOptions, num_hosts: int
) -> WeightLoader:
    if not options.dummy and needs_download(source, model.folder):
        # Weights that cannot fit are not worth fetching, so their declared sizes are tried first.
        declared_weights = open_weights(model, options.method, dummy=True)
        size_worker(model, options, declared_weights, num_hosts)
        fetch_weights(source, model.folder)
    return open_weights(model, options.method, dummy=options.dummy)


def _identity(
    model: Model, options: EngineOptions, kernels: str, weights: WeightLoader, tokenizer_json: str
) -> dict[str, str]:
    """Returns the worker's fingerprint, but for the hash of the weights."""
    scheme = scheme_while_loading(model.scheme, options.method) or model.scheme
    identity = {
        "protocol": fingerprint.PROTOCOL_VERSION,
        "quantization": scheme.method if scheme else "none",
        "tokenizer": fingerprint.short_hash(tokenizer_json),
        "config": fingerprint.short_hash(config_text(model)),
        "rope": rope_text(model),
        "dtype": options.storage_dtype,
        "kv_cache_dtype": options.kv_dtype,
        "page_layout": "cpu-packed" if kernels in NATIVE else "plain",
    }
    if options.kv_dtype == "fp8":
        identity["kv_scales"] = fingerprint.short_hash(weights.all_kv_scales().tobytes().hex())
    return identity


def _check_ranks_agree(
    identity: dict[str, str], options: EngineOptions, kernels: str, executor: Executor
) -> None:
    """Ranks that differed in any of this would not make the same collective calls."""
    own = identity | {
        "kernels": kernels,
        "expert_parallel": str(executor.shard.expert_parallel),
        "enforce_eager": str(options.enforce_eager),
        "max_num_seqs": str(options.max_num_seqs),
        "kv_offloading_size": str(options.kv_offloading_size),
        "kv_disk_cache_size": str(options.disk_tier_bytes),
    }
    for rank, theirs in enumerate(executor.gather(own)):
        if differing := fingerprint.difference(own, theirs):
            raise StartError(f"Ranks {executor.shard.rank} and {rank} differ in {differing}.")


def _plan_memory(
    model: Model,
    options: EngineOptions,
    weights: WeightLoader,
    executor: Executor,
    num_hosts: int,
    shared_pools: bool,
) -> Settings:
    """Rank 0 sizes the pools and the steps for all ranks."""
    is_rank_0 = executor.shard.rank == 0
    own_size = size_worker(model, options, weights, num_hosts) if is_rank_0 else None
    size = executor.gather(own_size)[0]
    assert size is not None
    return Settings(
        dtype=options.storage_dtype,
        kv_dtype=options.kv_dtype,
        pages=size.pages,
        max_positions=size.context_tokens,
        max_tokens=executor.gather(min(options.step_tokens, size.kv_cache_tokens))[0],
        threads=len(os.sched_getaffinity(0)),
        shared_pools=shared_pools,
    )


def _has_recurrent_state(model: Model) -> bool:
    return any(isinstance(group, StateGroup) for group in model.layout.groups)


def with_room_for_a_prompt_chunk(options: EngineOptions) -> EngineOptions:
    """Raises a step's token budget until one chunk of a prompt fits beside a full batch.

    Otherwise a prompt that is cut only into whole chunks would wait for as long as others decode.
    """
    sequences = min(options.max_num_seqs, options.step_tokens)
    needed_tokens = sequences - 1 + PROMPT_CHUNK_TOKENS
    if options.step_tokens >= needed_tokens:
        return options
    logger.warning(
        "--max-num-batched-tokens is raised to %d. On a GPU this model takes prompts in chunks of "
        "%d tokens, and one must fit beside the tokens of %d other sequences.",
        needed_tokens,
        PROMPT_CHUNK_TOKENS,
        sequences - 1,
    )
    return options.with_changes(max_num_batched_tokens=needed_tokens, max_num_seqs=sequences)


def _proposer(options: EngineOptions, model: Model) -> Proposer | None:
    if options.speculative_config is None:
        return None
    if _has_recurrent_state(model):
        logger.warning(
            "--speculative-config is off: a recurrent state cannot forget a rejected draft token."
        )
        return None
    return NgramProposer(read_ngram_config(options.speculative_config))


def _arithmetic(kernels: str, executor: Executor) -> str:
    """Names everything that decides a token's bits, besides the model itself."""
    facts = [kernels, f"revision {fingerprint.ARITHMETIC_REVISION}"]
    if kernels in ("cpu-portable", REFERENCE):
        facts.append(platform.machine())
    if kernels not in NATIVE:
        facts.append(f"torch {metadata.version('torch')}")
    if kernels == TRITON:
        import triton

        facts.append(visible_gpus()[executor.gpu].name)
        # The compiler decides in which order a kernel's threads add their parts.
        facts.append(f"Triton {triton.__version__}")
    if executor.shard.size > 1:
        facts.append(f"{executor.shard.size} ranks")
        if executor.shard.expert_parallel:
            facts.append("expert parallel")
    return ", ".join(facts)
