"""The OpenAPI document of some routes.

FastAPI never sees the bodies, the key or the error envelopes, so it lists only the parameters.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from types import GenericAlias
from typing import Any, get_args, get_type_hints

from fastapi import APIRouter
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from shunter.http.calls import KEYED, JsonBody
from shunter.http.errors import Envelope, ErrorReply
from shunter.validation import Json, require_either

JSON = "application/json"
EVENTS = "text/event-stream"

_FAILURE = (
    "A failure: 400 for a faulty request, 401 without the key, 404 for an unknown model or id, "
    "413 for a body that is too large, 429 beyond the rate limit, and 503 under load."
)
_FORBIDDEN = "The request's host or origin is not allowed."


def describe(
    routers: Sequence[APIRouter], envelopes: Mapping[str, Envelope], *, keyed: bool
) -> Json:
    """Of two routes with one path and method, the first is described, as the first is served."""
    routes: dict[tuple[str, str], APIRoute] = {}
    for route in (each for router in routers for each in router.routes):
        if isinstance(route, APIRoute) and route.include_in_schema:
            for method in route.methods or ():
                routes.setdefault((route.path_format, method.lower()), route)
    document = get_openapi(title="Shunter", version=version("shunter"), routes=[*routes.values()])
    schemas = _Schemas()
    for (path, method), route in routes.items():
        operation = document["paths"][path][method]
        operation["operationId"] = route.name.strip("/").replace("/", "_")
        operation["responses"] = dict(_responses(route, envelopes.get(path), schemas))
        if keyed and KEYED in route.dependencies:
            operation["security"] = [{"key": []}]
        if (body := _body(route)) and body.models:
            content = _content(schemas.of(*body.models))
            operation["requestBody"] = {"required": True, "content": content}
    document["components"] = {"schemas": schemas.fill()}
    if keyed:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document


def _responses(
    route: APIRoute, envelope: Envelope | None, schemas: "_Schemas"
) -> Iterator[tuple[str, Json]]:
    failure = get_args(get_type_hints(envelope)["return"])[1] if envelope else ErrorReply
    media_type = getattr(route.response_class, "media_type", JSON)
    content = _content(schemas.of(route.response_model or str), media_type)
    if (body := _body(route)) and body.events:
        content[EVENTS] = {"x-event-data": schemas.of(body.events)}
    yield "200", {"description": "Success", "content": content}
    for status, response in route.responses.items():
        content = _content(schemas.of(response["model"]))
        yield str(status), {"description": response.get("description", ""), "content": content}
    if envelope:  # Such a request is refused before it has a route.
        yield "403", {"description": _FORBIDDEN, "content": _content(schemas.of(ErrorReply))}
    yield "default", {"description": _FAILURE, "content": _content(schemas.of(failure))}


def _body(route: APIRoute) -> JsonBody | None:
    dependencies = (each.dependency for each in route.dependencies)
    return next((each for each in dependencies if isinstance(each, JsonBody)), None)


def _content(schema: Json, media_type: str = JSON) -> Json:
    return {media_type: {"schema": schema}}


class _Schemas:
    """Makes all schemas in one pass, since only then do two classes of one name stay apart."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Any, Json]] = []

    def of(self, *kinds: Any) -> Json:
        """It stays empty until `fill`."""
        alternatives: list[Json] = [{} for _ in kinds]
        self._wanted += zip(kinds, alternatives, strict=True)
        return {"anyOf": alternatives} if len(kinds) > 1 else alternatives[0]

    def fill(self) -> Json:
        """Returns the components that they refer to."""
        everything: Any = GenericAlias(tuple, tuple(kind for kind, _ in self._wanted))
        config = ConfigDict(use_attribute_docstrings=True)  # Each TypedDict inherits it.
        found = TypeAdapter(everything, config=config).json_schema(
            ref_template="#/components/schemas/{model}", schema_generator=_Generator
        )
        found = _compact(found)
        for (_, empty), schema in zip(self._wanted, found["prefixItems"], strict=True):
            empty.update(schema)
        return {name: schema | {"title": name} for name, schema in found["$defs"].items()}


def _compact(schema: Any) -> Any:
    """Makes an `anyOf` a list of types where that says the same, which reads as one line."""
    if isinstance(schema, list):
        return list(map(_compact, schema))
    if not isinstance(schema, dict):
        return schema
    schema = {key: _compact(value) for key, value in schema.items()}
    members = schema.get("anyOf", ())
    kinds = [each.get("type") for each in members]
    if not kinds or not all(isinstance(kind, str) for kind in kinds):
        return schema
    # A rule binds only values of its own type, unless it lists the values.
    rules = {key: value for each in members for key, value in each.items()}
    distinct = len({kind.replace("integer", "number") for kind in kinds}) == len(kinds)
    if not distinct or rules.keys() & {"enum", "const"}:
        return schema
    del schema["anyOf"]
    return rules | schema | {"type": kinds}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    def normalize_name(self, name: str) -> str:
        """`shunter.chat.tools._Tool`, which is asked for only in a clash, is `ChatToolsTool`."""
        words = re.findall("[A-Za-z0-9]+", re.sub(r"^shunter\.(protocols\.)?", "", name))
        return "".join(word[0].upper() + word[1:] for word in words)

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """A function can choose between members that overlap, which `oneOf` would forbid."""
        found = super().tagged_union_schema(schema)
        return {"anyOf": found["oneOf"]} if callable(schema["discriminator"]) else found

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> JsonSchemaValue:
        """Required fields come first, and each field's description has its other names."""
        found = super().model_fields_schema(schema)
        fields, required = found["properties"], found.get("required", [])
        for name, field in schema["fields"].items():
            if name in fields and (others := _other_names(field.get("validation_alias"), name)):
                text = fields[name].get("description", "")
                if unsaid := [f"`{each}`" for each in others if f"`{each}`" not in text]:
                    fields[name]["description"] = f"{text} Also {', '.join(unsaid)}.".strip()
                if name in required:
                    require_either(found, name, *others)
        found["properties"] = {name: fields[name] for name in required} | fields
        return found


def _other_names(alias: Iterable[Any] | None, name: str) -> list[str]:
    choices = [".".join(path) for path in alias or () if isinstance(path, list)]
    return [choice for choice in choices if choice != name]
