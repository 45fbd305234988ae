"""What clients see, and who may connect."""

import json
import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from kvrelay.config.options import Options, flag, read_json, seconds_flag

# vLLM's variable counts too, or a deployment that moves here would lose its key unnoticed.
API_KEY_VARIABLES = ("KVRELAY_API_KEY", "VLLM_API_KEY")
REDIS_URL_VARIABLE = "KVRELAY_REDIS_URL"  # The URL is a secret, because it may hold a password.

# The lowest and highest value that a request, or a model's defaults, may give a parameter.
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}

_MAX_BUFFER_MIB = 1 << 20
_STORE_MIB = 512
_HOST_NAME = re.compile(r"([\w.*-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?")
_JSON_LIST_START = re.compile(r'\[\s*["\]]')  # An IPv6 address begins with a bracket too.


def _check_json_object(text: str) -> str:
    if not text:
        return text
    return json.dumps(read_json(text, dict, example='{"a": 1}'))


def _read_json_strings(text: str) -> list[str]:
    return [str(item) for item in read_json(text, list, example='["a", "b"]')]


def _check_json_strings(text: str) -> str:
    return json.dumps(_read_json_strings(text))


def _split_host_names(values: tuple[str, ...]) -> tuple[str, ...]:
    """Splits at commas. A JSON list is taken too, since the neighbouring flags take one."""
    names = []
    for value in values:
        if _JSON_LIST_START.match(value):
            names += _read_json_strings(value)
        else:
            names += [name.strip() for name in value.split(",")]
    for name in names:
        if not _HOST_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a host name like llm.example.com or *.example.com")
    return tuple(names)


# JSON is kept as text, so that the options stay immutable and hashable.
JsonObject = Annotated[str, AfterValidator(_check_json_object)]
JsonStrings = Annotated[str, AfterValidator(_check_json_strings)]
HostNames = Annotated[tuple[str, ...], AfterValidator(_split_host_names)]


class TextOptions(Options):
    """The model as clients see it."""

    served_model_name: tuple[str, ...] = flag(
        (), "the names in the API (default MODEL)", metavar="NAME"
    )
    chat_template: str | None = flag(None, "a Jinja file, or the template itself", metavar="FILE")
    default_chat_template_kwargs: JsonObject = flag(
        "", "variables for the template, unless a request sets them", metavar="JSON"
    )
    generation_config: str = flag(
        "auto", "the folder of the sampling defaults; vllm for neutral ones", metavar="FOLDER"
    )
    override_generation_config: JsonObject = flag(
        "", "changes to the sampling defaults", metavar="JSON"
    )
    tool_call_parser: str = flag("auto", "how the model writes tool calls", metavar="NAME")
    reasoning_parser: str = flag("auto", "how the model marks its reasoning", metavar="NAME")


class RouterApiOptions(Options):
    """What requests may ask for."""

    enable_auto_tool_choice: bool = flag(True, "let the model decide whether to call tools")
    allow_control_tokens: bool = flag(
        False, "let users' and tools' messages spell control tokens, as vLLM does"
    )
    max_logprobs: int = flag(20, "most top logprobs for a token", ge=0, le=1024)
    share_cache_across_keys: bool = flag(
        False, "keep one prefix cache for all API keys, which lets them test each other's prompts"
    )


class GatewayOptions(Options):
    """How the gateway serves HTTP."""

    api_server_count: int = flag(1, "gateway processes that share the port", ge=1, le=256)
    allowed_hosts: HostNames = flag(
        (), "the Host names to serve, besides loopback's", metavar="NAME"
    )
    allowed_origins: JsonStrings = flag(
        "[]", "other origins whose pages may use the API", metavar="JSON"
    )
    allowed_methods: JsonStrings = flag('["*"]', "the methods that CORS allows", metavar="JSON")
    allowed_headers: JsonStrings = flag('["*"]', "the headers that CORS allows", metavar="JSON")
    allow_credentials: bool = flag(False, "let CORS requests carry credentials")
    body_buffer_mib: int = flag(
        48, "memory for requests that are arriving", ge=17, le=_MAX_BUFFER_MIB
    )
    reply_buffer_mib: int = flag(
        64, "memory for replies that are held until they end", ge=1, le=_MAX_BUFFER_MIB
    )
    response_store_ttl: float | None = seconds_flag(
        None, "keep the replies of /v1/responses in Redis for this long (default off)", ge=1
    )
    response_store_mib: int = flag(
        _STORE_MIB, "store no response while Redis uses more memory", ge=1, le=_MAX_BUFFER_MIB
    )
    root_path: str = flag("", "the prefix under which a proxy serves this", metavar="PATH")
    return_tokens_as_token_ids: bool = flag(False, "spell tokens as token_id:N in logprobs")

    @model_validator(mode="after")
    def _check_store_is_on(self) -> Self:
        if self.response_store_mib != _STORE_MIB and not self.response_store_ttl:
            raise ValueError("--response-store-mib needs --response-store-ttl")
        return self


class PublicSecurity(Options):
    """Keys and TLS for clients."""

    api_key: tuple[str, ...] = flag(
        (), "clients must send one of these", metavar="KEY", secret_variables=API_KEY_VARIABLES
    )
    ssl_certfile: str | None = flag(None, "serve over TLS, with this PEM chain", metavar="FILE")
    ssl_keyfile: str | None = flag(None, "its private key, if in another file", metavar="FILE")
    ssl_ca_certs: str | None = flag(None, "who signs clients' certificates", metavar="FILE")
    ssl_cert_reqs: int = flag(0, "2 requires a certificate from each client", ge=0, le=2)
    router_ca_certs: str | None = flag(
        None, "gateways reach routers over TLS, and trust this signer", metavar="FILE"
    )
    router_socket: str | None = flag(
        None, "a Unix socket on which the router serves this host's gateways", metavar="PATH"
    )


class ClusterSecurity(Options):
    """Trust between routers and workers."""

    cluster_token: str | None = flag(
        None,
        "workers answer only those who have it; `serve` makes one up",
        metavar="TOKEN",
        secret_variables=["KVRELAY_CLUSTER_TOKEN"],
    )
