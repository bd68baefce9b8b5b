"""Restates the tools whose schemas trip a template.

Some templates turn schemas into a notation of their own, and know only the schemas that their
authors tried. Only what the model is shown changes: parsers and grammars keep the real schema.
"""

import json
from collections.abc import Iterator
from typing import Any

from shunter.chat.markup.cases import case_types, cases
from shunter.chat.messages import Framing
from shunter.chat.template import QUESTION, ChatTemplate
from shunter.chat.tools import NO_PARAMETERS, Schema

_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum")
_STEPS_FOR_A_TYPE = 32
"""Few, since a request can have thousands of parameters, and any of their types will do."""


class Declarations:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        listed = {
            key: {"type": "string", "description": f"probe-{key}"} for key in ("a", *_KEYWORDS)
        }
        parameters = {"type": "object", "properties": listed, "required": []}
        function = {"name": "probe", "description": "probe", "parameters": parameters}
        text = self._probe([{"type": "function", "function": function}])
        self._hidden = [
            key for key in _KEYWORDS if "probe-a" in text and f"probe-{key}" not in text
        ]
        """Gemma 4's template takes parameters of these names for keywords, and leaves them out."""

    def restated(self, tools: Any) -> Any:
        """`chat_template_kwargs` can make the tools anything."""
        if not isinstance(tools, list):
            return tools
        if self._hidden:
            tools = list(map(self._with_hidden_described, tools))
        if self._probe(tools):
            return tools
        return [next((t for t in _plainer(tool) if self._probe([t])), tool) for tool in tools]

    def _with_hidden_described(self, tool: Any) -> Any:
        match tool:
            case {"function": {"parameters": {"properties": dict(listed)}} as function}:
                if hidden := {key: one for key, one in listed.items() if self._hides(key, one)}:
                    return {**tool, "function": _noting(function, "More parameters", hidden)}
        return tool

    def _hides(self, key: object, schema: object) -> bool:
        """The template leaves the parameter out, or some property within it."""
        match schema:
            case _ if key in self._hidden:
                return True
            case {"properties": dict(listed)}:
                return any(map(self._hides, listed, listed.values()))
            case {"items": items}:
                return self._hides(None, items)
        return False

    def _probe(self, tools: list[Any]) -> str:
        return self._template.probe([QUESTION], Framing(variables={"tools": tools}))


def _plainer(tool: Any) -> Iterator[Any]:
    """From the tool itself to one that only describes its schema. None of them loses anything."""
    yield tool
    match tool:
        case {"function": dict(function)}:
            schema = function.get("parameters")
            schema = schema if isinstance(schema, dict) else NO_PARAMETERS
            described = _noting(function, "Its parameters, as JSON Schema", schema)
            for plainer in (
                {**function, "parameters": schema},
                {**function, "parameters": _completed({"type": "object", **schema})},
                {**described, "parameters": _completed(_flat(schema))},
                {**described, "parameters": _completed(NO_PARAMETERS)},
            ):
                yield {**tool, "function": plainer}


def _completed(schema: Any) -> Any:
    """With the keywords that templates take for granted, at values that say nothing."""
    if not isinstance(schema, dict):
        return schema
    completed = dict(schema)
    if schema.get("type") == "object":
        completed = {"properties": {}, "required": [], **schema}
    if isinstance(listed := completed.get("properties"), dict):
        completed["properties"] = {
            key: {**_completed(one), "description": one.get("description") or ""}
            if isinstance(one, dict)
            else one
            for key, one in listed.items()
        }
    if "items" in schema:
        completed["items"] = _completed(schema["items"])
    return completed


def _flat(root: Schema) -> Schema:
    """Each parameter with only one type."""

    def only_type(schema: object) -> Schema:
        found = cases(schema, root, _STEPS_FOR_A_TYPE)
        types = {name for case in found for name in case_types(case) or ()}
        return {"type": min(types - {"null"}, default="string")}

    listed, required = root.get("properties"), root.get("required")
    return {
        "type": "object",
        "properties": {k: only_type(v) for k, v in listed.items()}
        if isinstance(listed, dict)
        else {},
        "required": required if isinstance(required, list) else [],
    }


def _noting(function: Any, label: str, schema: object) -> Schema:
    note = f"{label}: {json.dumps(schema, ensure_ascii=False)}"
    return {**function, "description": f"{function.get('description', '')} {note}".lstrip()}
