"""Flags that are defined once and shared between commands."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated, Any, TypeVar, get_type_hints

import typer

from shunter.settings import S

T = TypeVar("T")


def flag(*names: str, **options: Any) -> Any:
    """An option that can also be set by a variable, under each of its long names."""
    variables = [variable_for(name) for name in names if name.startswith("--")]
    return typer.Option(*names, envvar=variables, show_envvar=False, **options)


def variable_for(name: str) -> str:
    """`--max-pending` has `SHUNTER_MAX_PENDING`."""
    return "SHUNTER_" + identifier(name.partition("/")[0]).upper()


def identifier(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def flags_for(defaults: S, **options: Any) -> Callable[..., S]:
    """A group whose flags set fields of a dataclass. Each has its field's type and default."""

    def group(**values: Any) -> S:
        return replace(defaults, **values)

    kinds = get_type_hints(type(defaults))
    declare(group, (parameter(n, kinds[n], getattr(defaults, n), options[n]) for n in options))
    return group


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


def parameter(name: str, kind: Any, default: object, option: object) -> inspect.Parameter:
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=Annotated[kind, option])


def declare(function: Callable[..., object], parameters: Iterable[inspect.Parameter]) -> None:
    """Makes Typer see these parameters, which it passes by name."""
    named = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    function.__dict__["__signature__"] = inspect.Signature(named)
    function.__annotations__ = {each.name: each.annotation for each in named}
