"""Typed access to a model's settings."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from shunter.checkpoints.documents import read_json
from shunter.errors import LoadError

T = TypeVar("T")

MAX_COUNT = 2**31 - 1
MAX_MAGNITUDE = 1e30
"""With its reciprocal, well inside the range of float32."""


@dataclass(frozen=True, slots=True)
class Config:
    """A null counts as absent, a key without a default is required, and errors name the key."""

    values: Mapping[str, Any] = field(default_factory=dict)
    origin: str = "config.json"
    prefix: str = ""
    stored_as: Mapping[str, str] = field(default_factory=dict)
    """What the file calls the keys that have been renamed."""

    @staticmethod
    def read(path: Path, *, optional: bool = False) -> Config:
        absent = optional and not path.exists()
        return Config({} if absent else read_json(path), path.name)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def updated(self, **values: object) -> Config:
        return replace(self, values={**self.values, **values})

    def with_defaults(self, **defaults: object) -> Config:
        return self.updated(**{key: value for key, value in defaults.items() if key not in self})

    def renamed(self, names: Mapping[str, str]) -> Config:
        """Only the keys in `names`, under their new names. Errors still give the stored ones."""
        values = {name: self.values[key] for key, name in names.items() if key in self}
        stored_as = {name: self.prefix + key for key, name in names.items()}
        return Config(values, self.origin, stored_as=stored_as)

    def count(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_COUNT
    ) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and least <= value <= most

        return self._get(key, default, valid, f"an integer from {least:,} to {most:,}")

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, _is_number, f"a number within ±{MAX_MAGNITUDE}"))

    def positive(self, key: str, default: float | None = None) -> float:
        wanted = f"a number from {1 / MAX_MAGNITUDE:g} to {MAX_MAGNITUDE:g}"
        return float(self._get(key, default, _is_positive, wanted))

    def positives(self, key: str, length: int) -> list[float]:
        def valid(value: Any) -> bool:
            return type(value) is list and len(value) == length and all(map(_is_positive, value))

        return self._get(key, None, valid, f"a list of {length} positive numbers")

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, lambda value: type(value) is bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, lambda value: type(value) is str, "a string")

    def list_of(self, kind: type[T], key: str, default: list[T] | None = None) -> list[T]:
        def valid(value: Any) -> bool:
            return type(value) is list and set(map(type, value)) <= {kind}

        return self._get(key, default, valid, f"a list of {kind.__name__}")

    def section(self, key: str) -> Config:
        """A nested object. An absent one is empty, so that its own keys are reported missing."""
        if isinstance(nested := self.values.get(key), Config):  # It came from another file.
            return nested
        values: dict[str, Any] = self._get(key, {}, lambda value: type(value) is dict, "an object")
        return Config(values, self.origin, f"{self.prefix}{key}.")

    def under(self, section: str) -> Config:
        """Like `section`, where the dots are part of each key, as in GGUF."""
        prefix = f"{section}."
        values = {
            key.removeprefix(prefix): value
            for key, value in self.values.items()
            if key.startswith(prefix)
        }
        return Config(values, self.origin, self.prefix + prefix)

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        self.only(key, *options)
        return options[self.text(key, default)]

    def only(self, key: str, *supported: object) -> None:
        """Refuses a key that is present with any other value."""
        if key in self and self.values[key] not in supported:
            known = ", ".join(map(_show, supported)) or "null"
            raise self.error(key, f"is {_show(self.values[key])}; Shunter supports only {known}")

    def spelling(self, *keys: str) -> str:
        """The first of several names for one setting that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def error(self, key: str, problem: str) -> LoadError:
        return LoadError(f"{self.origin}: {self.stored_as.get(key, self.prefix + key)} {problem}")

    def _get(self, key: str, default: T | None, valid: Callable[[Any], bool], wanted: str) -> T:
        if key not in self:
            if default is None:
                raise self.error(key, "is missing")
            return default
        value: T = self.values[key]
        if not valid(value):
            raise self.error(key, f"must be {wanted}, not {_show(value)}")
        return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= MAX_MAGNITUDE


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value >= 1 / MAX_MAGNITUDE


def _show(value: object) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
