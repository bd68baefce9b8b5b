"""Makes an OpenAPI document into a reference: routes in groups, with examples for its models."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from shunter.http.openapi import JSON
from shunter.server.examples import GROUPS, Entry
from shunter.validation import Json

_INTRODUCTION = (
    "In a request, null asks for a field's default. A field of another server is refused if it "
    "would change the answer and cannot be honoured. Only `/v1/systemone` refuses unknown fields."
)
_SEVERAL = (
    "This server has several models. A POST names one in its body's `model`, and waits while it "
    "loads. Any other request names one with `?model=`. A GET of a model that is not loaded "
    "gets a 409."
)
_UNLISTED = "Other routes"

Cards = Sequence[Mapping[str, Any]]
"""As `GET /v1/models` lists them. Each needs only its `id`."""


def reference(document: Json, cards: Cards, *, by_query: Collection[str] = ()) -> Json:
    """`by_query` has the routes of one model among several. With no body they need `?model=`."""
    document = deepcopy(document)
    paths, groups = {}, []
    for group, path, entry in _entries(document["paths"]):
        paths[path] = document["paths"][path]
        groups.append(group)
        capable = (card for card in cards if entry.needs in card.get("capabilities", ()))
        model = next(capable, cards[0])["id"]
        for operation in paths[path].values():
            operation |= {"tags": [group], "summary": entry.title or operation["summary"]}
            _illustrate(operation, path, entry, model)
            if path in by_query and "requestBody" not in operation:
                _ask_for_model(operation, model)
    document["info"]["description"] = "\n\n".join([_INTRODUCTION, *[_SEVERAL] * bool(by_query)])
    return document | {"paths": paths, "tags": [{"name": name} for name in dict.fromkeys(groups)]}


def _entries(paths: Collection[str]) -> Iterator[tuple[str, str, Entry]]:
    listed = {path: (group, entry) for group in GROUPS for path, entry in GROUPS[group].items()}
    yield from ((group, path, entry) for path, (group, entry) in listed.items() if path in paths)
    yield from ((_UNLISTED, path, Entry("")) for path in paths if path not in listed)


def _illustrate(operation: Json, path: str, entry: Entry, model: str) -> None:
    if entry.examples:
        operation["requestBody"]["content"][JSON]["examples"] = {
            title: {"summary": title, "value": {"model": model, **body}}
            for title, body in entry.examples.items()
        }
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "path":
            parameter["example"] = model if path == "/v1/models/{id}" else "chatcmpl-0123"


def _ask_for_model(operation: Json, model: str) -> None:
    others = [each for each in operation.get("parameters", ()) if each["name"] != "model"]
    parameter = {"name": "model", "in": "query", "required": True, "schema": {"type": "string"}}
    operation["parameters"] = [parameter | {"example": model}, *others]
