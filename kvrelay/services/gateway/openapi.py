"""The OpenAPI document. Bodies are read by hand, so FastAPI cannot learn their shapes itself."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kvrelay.services.gateway.auth import PROBES
from kvrelay.services.runtime.security import policy

_SCHEMAS = "#/components/schemas/"


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


def document(app: FastAPI, bodies: Mapping[str, type[BaseModel]]) -> dict[str, Any]:
    """`bodies` has each POST route's model."""

    def json_of(kind: type[BaseModel]) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}}

    spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
    kinds: list[type[BaseModel]] = [*bodies.values(), Error]
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template=_SCHEMAS + "{model}"
    )
    key = {"type": "http", "scheme": "bearer"}
    spec["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"key": key}}
    for path, methods in spec["paths"].items():
        for operation in methods.values():
            responses = operation["responses"]
            responses.pop("422", None)
            responses["4XX"] = {"description": "The request is at fault", **json_of(Error)}
            responses["5XX"] = {"description": "The server is at fault", **json_of(Error)}
            if policy().accepted and path not in PROBES:
                operation["security"] = [{"key": []}]
            if kind := bodies.get(path):
                operation["requestBody"] = {"required": True, **json_of(kind)}
                if "stream" in kind.model_fields:
                    responses["200"]["content"]["text/event-stream"] = {}
    return spec
