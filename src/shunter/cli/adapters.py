"""`--lora-modules`, in each of the ways that vLLM takes it."""

import json
import re
from collections.abc import Iterable

from shunter.errors import ShunterError

LORA_MODULES = "--lora-modules"

ADAPTER = re.compile(r"\{.*|(?!-)[^=]+=.*", re.DOTALL)
"""What can follow the flag's first value as another."""


def named_adapters(values: Iterable[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, path in map(_name_and_path, values):
        if name in adapters:
            raise ShunterError(f"{LORA_MODULES} names {name} twice")
        adapters[name] = path
    return adapters


def _name_and_path(value: str) -> tuple[str, str]:
    name, _, path = value.partition("=")
    if value.startswith("{"):
        try:
            fields = json.loads(value)
        except ValueError as error:
            raise ShunterError(f"{LORA_MODULES}: {value} is not valid JSON: {error}") from None
        # In vLLM the third only labels the adapter's parent, which here is always the model.
        if unknown := fields.keys() - {"name", "path", "base_model_name"}:
            raise ShunterError(f"{LORA_MODULES} takes no {min(unknown)!r}")
        name, path = fields.get("name"), fields.get("path")
    if not all(isinstance(part, str) and part for part in (name, path)):
        raise ShunterError(f"{LORA_MODULES} takes NAME=PATH, not {value!r}")
    return name, path
