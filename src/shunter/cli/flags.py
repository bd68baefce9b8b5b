"""Flags that are defined once and shared between commands."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import typer

T = TypeVar("T")


def flag(*names: str, **options: Any) -> Any:
    """An option that can also be set by a variable."""
    return typer.Option(*names, envvar=variable_for(names[0]), show_envvar=False, **options)


def variable_for(name: str) -> str:
    """`--max-pending` has `SHUNTER_MAX_PENDING`."""
    return "SHUNTER_" + identifier(name.partition("/")[0]).upper()


def identifier(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def takes(**groups: Callable[..., object]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Replaces parameters of a command by groups of flags.

    A group is a function whose own parameters are flags. With `@takes(settings=model_settings)`,
    a command has all of those flags, and receives the function's result as `settings`.
    """

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def expanded(**values: Any) -> T:
            results = {
                name: group(**{member: values.pop(member) for member in members[name]})
                for name, group in groups.items()
            }
            return command(**values, **results)

        own = inspect.signature(command).parameters
        declare(
            expanded, (p for name in own for p in members.get(name, {name: own[name]}).values())
        )
        return expanded

    return decorate


def declare(function: Callable[..., object], parameters: Iterable[inspect.Parameter]) -> None:
    """Makes Typer see these parameters, which it passes by name."""
    named = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__dict__["__signature__"] = inspect.Signature(named)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in named}
