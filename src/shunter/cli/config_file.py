"""Reads `--config`: YAML whose keys are flags, at the top for all models and under each for it.

Values stay the text that was typed, for the flag to read. YAML's own types would make False of
`speculative: off`, and 3.1 of a model called `3.10`.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from shunter.checkpoints.locations import user_path
from shunter.cli.adapters import LORA_MODULES
from shunter.cli.flags import variable_for
from shunter.errors import ShunterError

MAX_BYTES = 1 << 20
MAX_MERGES = 8
"""How deep `<<: *anchor` can go."""

_MODELS, _MERGE = "models", "<<"
_NULLS = ("", "~", "null", "Null", "NULL")
_VARIABLE = re.compile(r"\$\{\w+(:?[-?].*)?\}|\$[A-Z_][A-Z0-9_]*(/|$)")


@dataclass(frozen=True, slots=True)
class Setting:
    flag: str
    values: list[str]
    place: str
    """For messages."""


@dataclass(frozen=True, slots=True)
class ConfigFile:
    folder: Path
    """Relative paths start here."""
    shared: list[Setting]
    models: dict[str, list[Setting]]


def read_config(path: Path) -> ConfigFile:
    """JSON is YAML too."""
    expanded = user_path(str(path))
    try:
        with expanded.open("rb") as file:
            if len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ShunterError(f"it is larger than {MAX_BYTES >> 20} MB")
        top = _entries(yaml.compose(text, yaml.BaseLoader), "flags and `models:`")
        listed = _entries(top.pop(_MODELS), "names of models") if _MODELS in top else {}
        models = {name: _model(path, node) for name, node in listed.items()}
        folder = Path(os.path.abspath(expanded)).parent  # noqa: PTH100
        return ConfigFile(folder, _settings(path, top), models)
    except OSError as error:
        reason = str(error.strerror)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        tabs = "'\\t'" in str(error.problem)
        reason = line + ("YAML is indented with spaces, not tabs" if tabs else str(error.problem))
    except yaml.YAMLError:
        reason = "it is not text in UTF-8 or UTF-16"
    except (ShunterError, RecursionError) as error:
        reason = str(error)
    raise ShunterError(f"{path} cannot be used: {reason}")


def _model(path: Path, node: yaml.Node) -> list[Setting]:
    if isinstance(node, yaml.ScalarNode):
        return _settings(path, {} if _is_empty(node) else {"model": node})
    return _settings(path, _entries(node, "flags"))


def _settings(path: Path, entries: dict[str, yaml.Node]) -> list[Setting]:
    """A key that begins with `x-` only holds anchors, as in Compose's files."""
    return [
        Setting(_flag(key), list(_values(key, node)), f"{path}, {_line(node)}")
        for key, node in entries.items()
        if not key.startswith("x-")
    ]


def _flag(key: str) -> str:
    return key if key.startswith("-") else "--" + key.replace("_", "-")


def _values(key: str, node: yaml.Node) -> Iterator[str]:
    """A mapping is a list of `NAME=VALUE`, as adapters are given."""
    if _is_empty(node):
        raise ShunterError(f"{_line(node)}: {key} has no value")
    if isinstance(node, yaml.MappingNode) and _flag(key) == LORA_MODULES:
        pairs = _entries(node, "names").items()
        yield from (f"{name}={_scalar(key, value)}" for name, value in pairs)
    else:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        yield from (_scalar(key, item) for item in items)


def _scalar(key: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ShunterError(f"{_line(node)}: {key} takes no nested value. Put JSON in quotes")
    if _is_empty(node):
        raise ShunterError(f"{_line(node)}: {key} has no value")
    # Taken as text, `api-key: ${KEY}` would be a key that anybody can guess.
    if node.tag.startswith("!") or _VARIABLE.match(node.value):
        advice = f"Write the value, or leave it out and set {variable_for(_flag(key))}"
        raise ShunterError(f"{_line(node)}: variables and tags are not expanded. {advice}")
    return str(node.value)


def _is_empty(node: yaml.Node) -> bool:
    plain = isinstance(node, yaml.ScalarNode) and node.style is None
    return node.value in _NULLS if plain else not node.value


def _entries(node: yaml.Node | None, what: str, merges: int = 0) -> dict[str, yaml.Node]:
    """YAML would let the last of two equal keys win, and so lose a model that was copied."""
    if not isinstance(node, yaml.MappingNode):
        where = f"{_line(node)}: " if node else "it is empty: "
        raise ShunterError(f"{where}expected {what}, each on a line as `name: value`")
    own: dict[str, yaml.Node] = {}
    for key, value in node.value:
        if not (isinstance(key, yaml.ScalarNode) and key.value.strip()):
            raise ShunterError(f"{_line(key)}: expected a name")
        if key.value in own:
            raise ShunterError(f"{_line(key)}: {key.value} is given twice")
        own[key.value] = value
    if not (merged := own.pop(_MERGE, None)):
        return own
    if merges == MAX_MERGES:
        raise ShunterError(f"{_line(node)}: merges go more than {MAX_MERGES} deep")
    return _entries(merged, what, merges + 1) | own


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"
