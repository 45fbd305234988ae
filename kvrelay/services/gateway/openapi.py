"""Builds the OpenAPI document.

Handlers read their bodies through the gateway's budgets, so FastAPI does not know the bodies'
models. They are added here from what each protocol declares.
"""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kvrelay.services.gateway import apis
from kvrelay.services.gateway.auth import PROBE_PATHS
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.runtime.security import policy

_References = dict[type, Json]  # the "$ref" object for each model

_SCHEMA_PREFIX = "#/components/schemas/"
_BEARER_SCHEME = "key"


def document(app: FastAPI) -> Json:
    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    schemas, references = _schemas()
    spec["components"] = {"schemas": schemas, "securitySchemes": _security_schemes()}
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            _complete_operation(path, method, operation, references)
    # The routes that take a body are the ones that readers look for, so they come first.
    spec["paths"] = dict(sorted(spec["paths"].items(), key=lambda item: "post" not in item[1]))
    return spec


def _schemas() -> tuple[Json, _References]:
    """Where two protocols have classes of one name, pydantic adds their modules to the names."""
    models: list[type[BaseModel]] = []
    for protocol in apis.PROTOCOLS:
        models += [model for model in protocol.paths.values() if model]
        models.append(protocol.error_model)
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMA_PREFIX + "{model}"
    )
    return schemas["$defs"], {model: reference for (model, _), reference in references.items()}


def _security_schemes() -> Json:
    schemes = {_BEARER_SCHEME: {"type": "http", "scheme": "bearer"}}
    for protocol in apis.PROTOCOLS:
        if header := protocol.key_header:
            schemes[header] = {"type": "apiKey", "in": "header", "name": header}
    return schemes


def _complete_operation(path: str, method: str, operation: Json, references: _References) -> None:
    """Adds the errors, the key and the body to what FastAPI says of a route."""
    protocol = apis.protocol_at(path)
    responses = operation["responses"]
    responses.pop("422", None)  # FastAPI's own validation error, which no route returns
    error_content = _json_content(references[protocol.error_model])
    responses["4XX"] = {"description": "The request is at fault", "content": error_content}
    responses["5XX"] = {"description": "The server is at fault", "content": error_content}

    if policy().accepted and path not in PROBE_PATHS:
        operation["security"] = [{_BEARER_SCHEME: []}]
        if protocol.key_header:
            operation["security"].append({protocol.key_header: []})

    body_model = protocol.paths.get(path)
    if body_model and method == "post":
        body_content = _json_content(references[body_model])
        operation["requestBody"] = {"required": True, "content": body_content}
        if "stream" in body_model.model_fields:
            responses["200"]["content"]["text/event-stream"] = {}


def _json_content(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
