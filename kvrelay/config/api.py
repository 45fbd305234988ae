"""What clients see, and who may connect."""

import argparse
import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.config.options import Options, flag, whole

REDIS_URL_VARIABLE = "KVRELAY_REDIS_URL"  # a URL may hold a password


def _json(kind: type, example: str, text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), kind):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not JSON like '{example}'")


def _json_object(text: str) -> str:
    return text and json.dumps(_json(dict, '{"a": 1}', text))


def _json_strings(text: str) -> str:
    return json.dumps([str(item) for item in _json(list, '["a", "b"]', text)])


def _host_names(text: str) -> str:
    """Joined by commas. A JSON list is taken too, since the neighbouring flags take one."""
    is_json = re.match(r'\[\s*["\]]', text)  # and not an IPv6 address in brackets
    names = json.loads(_json_strings(text)) if is_json else map(str.strip, text.split(","))
    checked = []
    for name in names:
        if not re.fullmatch(r"([\w.*-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?", name):
            raise argparse.ArgumentTypeError(
                f"{name!r} is not a host name like llm.example.com or *.example.com"
            )
        checked.append(name)
    return ",".join(checked)


@dataclass(frozen=True)
class TextOptions(Options):
    """The model as clients see it."""

    served_model_name: tuple[str, ...] = flag(
        (), "the names in the API (default MODEL)", metavar="NAME"
    )
    chat_template: str | None = flag(None, "a Jinja file, or the template itself", metavar="FILE")
    default_chat_template_kwargs: str = flag(
        "", "variables for the template, unless a request sets them", _json_object, metavar="JSON"
    )
    generation_config: str = flag(
        "auto", "the folder of the sampling defaults; vllm for neutral ones", metavar="FOLDER"
    )
    override_generation_config: str = flag("", "changes to them", _json_object, metavar="JSON")
    tool_call_parser: str = flag("auto", "how the model writes tool calls", metavar="NAME")
    reasoning_parser: str = flag("auto", "how it marks its reasoning", metavar="NAME")


@dataclass(frozen=True)
class RouterApiOptions:
    """Requests."""

    enable_auto_tool_choice: bool = flag(True, "let the model decide whether to call tools")
    allow_control_tokens: bool = flag(
        False, "let users' and tools' messages spell control tokens, as vLLM does"
    )
    max_logprobs: int = flag(20, "most alternatives for a token", whole(0, 1024))
    share_cache_across_keys: bool = flag(
        False, "keep one prefix cache for all API keys, which lets them test each other's prompts"
    )


@dataclass(frozen=True)
class GatewayOptions:
    """HTTP."""

    api_server_count: int = flag(1, "gateway processes that share the port", whole(1, 256))
    allowed_hosts: tuple[str, ...] = flag(
        (), "the Host names to serve, besides loopback's", _host_names, metavar="NAME"
    )
    allowed_origins: str = flag(
        "[]", "other origins whose pages may use the API", _json_strings, metavar="JSON"
    )
    allowed_methods: str = flag('["*"]', "for CORS", _json_strings, metavar="JSON")
    allowed_headers: str = flag('["*"]', "for CORS", _json_strings, metavar="JSON")
    allow_credentials: bool = flag(False, "for CORS")
    body_buffer_mib: int = flag(48, "memory for requests that are arriving", whole(17, 1 << 20))
    reply_buffer_mib: int = flag(64, "memory for replies that are not streamed", whole(1, 1 << 20))
    root_path: str = flag("", "the prefix under which a proxy serves this", metavar="PATH")
    return_tokens_as_token_ids: bool = flag(False, "spell tokens as token_id:N in logprobs")


@dataclass(frozen=True)
class PublicSecurity:
    """Keys and TLS for clients."""

    api_key: tuple[str, ...] = flag(
        (), "clients must send one of these", metavar="KEY", secret_variable="KVRELAY_API_KEY"
    )
    ssl_certfile: str | None = flag(None, "serve over TLS, with this PEM chain", metavar="FILE")
    ssl_keyfile: str | None = flag(None, "its private key, if in another file", metavar="FILE")
    ssl_ca_certs: str | None = flag(None, "who signs clients' certificates", metavar="FILE")
    ssl_cert_reqs: int = flag(0, "2 requires a certificate from each client", whole(0, 2))
    router_ca_certs: str | None = flag(
        None, "gateways reach routers over TLS, and trust this signer", metavar="FILE"
    )
    router_socket: str | None = flag(
        None, "a Unix socket on which the router serves this host's gateways", metavar="PATH"
    )

    def for_new_cluster(self, folder: str) -> "PublicSecurity":
        """What `serve` gives its children. A certificate seldom names the loopback address."""
        if not self.ssl_certfile:
            return self
        return replace(self, router_socket=self.router_socket or f"{folder}/router.sock")


@dataclass(frozen=True)
class ClusterSecurity:
    """Trust between routers and workers."""

    cluster_token: str | None = flag(
        None,
        "workers answer only those who have it; `serve` makes one up",
        metavar="TOKEN",
        secret_variable="KVRELAY_CLUSTER_TOKEN",
    )

    def for_new_cluster(self) -> "ClusterSecurity":
        """What `serve` gives its children."""
        return replace(self, cluster_token=self.cluster_token or secrets.token_urlsafe(32))
