"""The OpenAPI document, derived from the types that validate requests and shape replies."""

import inspect
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from starlette.routing import compile_path

from shunter.server.bodies import Json
from shunter.server.errors import ErrorReply
from shunter.server.routing import Route


def describe(routes: Sequence[Route[Any]], *, keyed: bool) -> Json:
    kinds: dict[Any, None] = dict.fromkeys(
        kind
        for route in routes
        for kind in (ErrorReply, route.body, route.reply, route.events, *route.failures.values())
        if kind is not None and not isinstance(kind, str)
    )
    found, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas: dict[object, Json] = {kind: schema for (kind, _), schema in found.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Shunter", "version": version("shunter")},
        "paths": {
            compile_path(route.path)[1]: {route.method.lower(): _operation(route, schemas, keyed)}
            for route in routes
        },
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route[Any], schemas: Mapping[object, Json], keyed: bool) -> Json:
    def content(kind: object) -> Json:
        return (
            {kind: {}} if isinstance(kind, str) else {"application/json": {"schema": schemas[kind]}}
        )

    success = content(route.reply)
    if route.events:
        success["text/event-stream"] = {"x-event-data": schemas[route.events]}
    failures = {str(status): kind for status, kind in route.failures.items()}
    operation: Json = {
        "operationId": route.handler.__name__,
        "description": inspect.getdoc(route.handler),
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in compile_path(route.path)[2]
        ],
        "responses": {"200": {"description": "Success", "content": success}}
        | {
            status: {"description": "Failure", "content": content(kind)}
            for status, kind in {**failures, "default": ErrorReply}.items()
        },
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": content(route.body)}
    if keyed and not route.public:
        operation["security"] = [{"key": []}]
    return operation
