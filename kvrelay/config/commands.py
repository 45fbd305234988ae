"""The config of each command: the groups of flags that it inherits, and the flags of its own."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import PlainValidator, model_validator

from kvrelay.config.api import (
    REDIS_URL_VARIABLE,
    ClusterSecurity,
    GatewayOptions,
    PublicSecurity,
    RouterApiOptions,
    TextOptions,
)
from kvrelay.config.engine import EngineOptions
from kvrelay.config.faults import (
    FenceOptions,
    HangOptions,
    ResumeOptions,
    RoutingOptions,
    ShutdownOptions,
)
from kvrelay.config.listen import (
    Address,
    GrpcPortOptions,
    GrpcServerOptions,
    HttpPortOptions,
    NetworkOptions,
    port_flag,
)
from kvrelay.config.options import MAX_INT, REQUIRED, CommandConfig, Options, flag, seconds_flag
from kvrelay.config.parallel import MAX_WORKERS, NodeOptions, ParallelOptions, RankOptions
from kvrelay.config.server import ClientOptions
from kvrelay.config.telemetry import LogOptions, MonitorOptions
from kvrelay.preflight.environment.import_timeout import (
    DOCTOR_TIMEOUT_S,
    MAX_TIMEOUT_S,
    MIN_TIMEOUT_S,
    START_TIMEOUT_S,
)
from kvrelay.preflight.memory.hardware import Hardware, named_gpus


def _import_timeout_flag(default_s: float) -> Any:
    help = "after which an import counts as hung"
    return seconds_flag(default_s, help, ge=MIN_TIMEOUT_S, le=MAX_TIMEOUT_S)


def _json_flag(help: str = "print JSON, for programs") -> Any:
    """Returns the flag --json. A field cannot have that name, which is a method of pydantic's."""
    return flag(False, help, name="--json")


class ModelOptions(Options):
    """The model."""

    model: str = flag(REQUIRED, "a hub name or a folder", metavar="MODEL")
    import_timeout: float = _import_timeout_flag(START_TIMEOUT_S)


class ServiceConfig(ShutdownOptions, LogOptions, CommandConfig):
    """The config of a command that runs one service, and that `serve` may start as a child."""


class WorkerConfig(
    ModelOptions,
    GrpcServerOptions,
    EngineOptions,
    RankOptions,
    NodeOptions,
    TextOptions,
    HangOptions,
    FenceOptions,
    ClusterSecurity,
    ServiceConfig,
):
    """What the workers of both roles are told."""

    grpc_port: int = port_flag(0, "routers and other workers")

    @property
    def transfers_kv(self) -> bool:
        return True


class PrefillConfig(WorkerConfig):
    command = "prefill"


class DecodeConfig(WorkerConfig):
    command = "decode"

    colocated: bool = flag(False, "exchange no KV with other workers, and do not start NIXL")

    @property
    def transfers_kv(self) -> bool:
        return not self.colocated


class RouterConfig(
    GrpcServerOptions,
    RoutingOptions,
    HangOptions,
    RouterApiOptions,
    MonitorOptions,
    PublicSecurity,
    ClusterSecurity,
    ServiceConfig,
):
    command = "router"

    worker: tuple[Address, ...] = flag(
        (), "a worker to use without Redis; may be repeated", metavar="HOST:PORT", repeated=True
    )

    @model_validator(mode="after")
    def _check_workers_can_be_found(self) -> Self:
        if not (self.redis_url or self.worker):
            raise ValueError("give --redis-url, or each worker's address with --worker")
        return self


class GatewayConfig(
    NetworkOptions, HttpPortOptions, GatewayOptions, ResumeOptions, PublicSecurity, ServiceConfig
):
    command = "gateway"

    router: tuple[Address, ...] = flag(
        (), "a router to use without Redis; may be repeated", metavar="HOST:PORT", repeated=True
    )

    @classmethod
    def resolve(cls, given: Mapping[str, object], environment: Mapping[str, str]) -> Self:
        if given.get("router") and not given.get("response_store_ttl"):
            # A Redis URL in the environment may be meant for other services, so --router wins.
            given = {"redis_url": None, **given}
        return super().resolve(given, environment)

    @model_validator(mode="after")
    def _check_one_way_to_a_router(self) -> Self:
        if self.response_store_ttl:
            # With --router as well, Redis serves only the store.
            if not self.redis_url:
                raise ValueError("--response-store-ttl keeps responses in Redis: give --redis-url")
        elif bool(self.redis_url) == bool(self.router):
            raise ValueError("give either --redis-url or --router")
        return self


class ServeConfig(
    ModelOptions,
    NetworkOptions,
    HttpPortOptions,
    GrpcPortOptions,
    EngineOptions,
    ParallelOptions,
    TextOptions,
    RoutingOptions,
    HangOptions,
    FenceOptions,
    RouterApiOptions,
    GatewayOptions,
    ResumeOptions,
    PublicSecurity,
    ClusterSecurity,
    MonitorOptions,
    LogOptions,
    ShutdownOptions,
    CommandConfig,
):
    """`serve` takes the groups of all the services, and extracts each child's config from them."""

    command = "serve"

    prefill_workers: int | None = flag(
        None,
        "0 is colocated serving (default 1, or 0 without a GPU or memory for one)",
        ge=0,
        le=MAX_WORKERS,
    )
    decode_workers: int | None = flag(
        None, "workers that generate tokens (default 1)", ge=1, le=MAX_WORKERS
    )
    colocated: bool = flag(
        False, "--prefill-workers 0, with workers that exchange no KV and do not start NIXL"
    )
    borrow_cores: bool = flag(
        True, "let a CPU worker use its neighbour's cores while those are idle (default on)"
    )

    @classmethod
    def resolve(cls, given: Mapping[str, object], environment: Mapping[str, str]) -> Self:
        if given.get("colocated"):
            given = {"prefill_workers": 0, **given}
        return super().resolve(given, environment)

    @model_validator(mode="after")
    def _check_colocated_has_no_prefill_worker(self) -> Self:
        if self.colocated and self.prefill_workers:
            raise ValueError("--colocated and --prefill-workers contradict each other")
        return self


class PlanConfig(ServeConfig):
    command = "plan"

    gpus: Annotated[Hardware, PlainValidator(named_gpus)] | None = flag(
        None,
        "plan for these GPUs, such as 8x141GB or 4xH100 (default: this machine)",
        metavar="NxGPU",
    )
    as_json: bool = _json_flag()

    @model_validator(mode="after")
    def _check_device(self) -> Self:
        if self.gpus and self.device == "cpu":
            raise ValueError("--gpus and --device cpu contradict each other")
        return self


class DoctorConfig(CommandConfig):
    command = "doctor"

    as_json: bool = _json_flag()
    redis_url: str | None = flag(
        None,
        "try this server, and not a private one",
        metavar="URL",
        secret_variables=[REDIS_URL_VARIABLE],
    )
    import_timeout: float = _import_timeout_flag(DOCTOR_TIMEOUT_S)
    gpu: bool = flag(
        False, "also check and time the kernels on the first visible GPU, within 8 minutes"
    )
    gpu_parts: tuple[str, ...] = flag((), "run only these parts of --gpu", metavar="PART")
    gpu_interpreter: bool = flag(
        False, "run the parts of --gpu on the CPU, under Triton's interpreter and at small sizes"
    )

    @model_validator(mode="after")
    def _check_gpu_flags(self) -> Self:
        if (self.gpu_parts or self.gpu_interpreter) and not self.gpu:
            raise ValueError("--gpu-parts and --gpu-interpreter need --gpu")
        return self


class ChatConfig(ClientOptions, CommandConfig):
    command = "chat"

    model_name: str | None = flag(
        None, "default: the first in /v1/models", metavar="NAME", aliases=["--model"]
    )
    system_prompt: str | None = flag(None, "a system message to begin with", metavar="TEXT")
    max_tokens: int | None = flag(None, "the longest reply", ge=1, le=MAX_INT)
    quick: str | None = flag(
        None, "answer this one message, and exit", metavar="MESSAGE", aliases=["-q"]
    )


class StatusConfig(ClientOptions, CommandConfig):
    command = "status"

    watch: bool = flag(False, "look again every second, until Ctrl-C")
    as_json: bool = _json_flag("print JSON; with --watch, one line each time")


class ProbeConfig(CommandConfig):
    command = "probe"

    target: str = flag(
        REQUIRED,
        "a gateway's URL, or HOST:PORT of a router or a worker",
        metavar="TARGET",
        positional=True,
    )
