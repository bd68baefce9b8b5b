"""The one place that reads environment variables, apart from those that stand for flags."""

import os


def variable(name: str | None) -> str | None:
    """None if it is not set. An empty one counts as unset, except in `raw`."""
    return raw(name) or None


def raw(name: str | None) -> str | None:
    return os.environ.get(name) if name else None


def names(prefix: str) -> set[str]:
    """Of those that are set and begin so."""
    return {name for name in os.environ if name.startswith(prefix) and variable(name)}


def for_child(**changes: str) -> dict[str, str]:
    return {**os.environ, **changes}


def set_default(name: str, value: str) -> None:
    """For a library that is configured in no other way."""
    os.environ.setdefault(name, value)
