"""The flags that a command was given, wherever from, in a form that can be handed on."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import typer
from typer.core import TyperOption

from shunter.checkpoints.locations import user_path
from shunter.cli.command import Command
from shunter.cli.config_file import Setting
from shunter.errors import ShunterError
from shunter.settings import no_effect

Given = dict[str, bool | str | list[str]]
"""By the names of the command's parameters."""

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MAYBE_PATHS = ("model_option", "checkpoint", "mmproj", "draft_model", "pins", "chat_template")
_PATHS = ("cache_dir", "lora_dir", "api_key_file")
_COMMA_LISTS = {"name", "allowed_origins", "allowed_hosts"}


def given_flags(
    context: typer.Context, sources: Collection[str] = ("COMMANDLINE", "ENVIRONMENT", "DEFAULT_MAP")
) -> Given:
    given: Given = {}
    for name in _options(context):
        source = context.get_parameter_source(name)
        if source and source.name in sources:
            match context.params[name]:
                case bool(on):
                    given[name] = on
                case list(values) | tuple(values):
                    given[name] = [*map(str, values)]
                case value:
                    given[name] = str(value)
    return given


def from_file(context: typer.Context, settings: Iterable[Setting], folder: Path) -> Given:
    """Each is read as it would be on the command line, so other servers' flags work too."""
    assert isinstance(context.command, Command)
    command, given = context.command.without_variables(), Given()
    setters: dict[str, Setting] = {}
    switches = {
        flag: (name, flag in option.opts)
        for name, option in _options(context).items()
        for flag in (*option.opts, *option.secondary_opts)
        if option.is_flag
    }
    for setting in settings:
        try:
            if setting.flag == "--config":
                raise ShunterError("a config file cannot name another")
            if setting.flag in switches:
                name, positive = switches[setting.flag]
                found = Given({name: _switch(setting) == positive})
            else:
                found = _parsed(command, setting)
        except typer.BadParameter as error:
            raise ShunterError(f"{setting.place}: {error.format_message()}") from None
        except ShunterError as error:
            raise ShunterError(f"{setting.place}: {error}") from None
        for name, value in found.items():
            if (earlier := setters.get(name)) and earlier.flag != setting.flag:
                no_effect(f"{earlier.place}: {earlier.flag}", f"{setting.flag} sets the same")
            given[name], setters[name] = _located(name, value, folder), setting
    return given


def model_from_file(
    context: typer.Context, name: str, settings: Iterable[Setting], folder: Path
) -> Given:
    """Without `model:`, its name says where it is."""
    source = Given(model_option=_located("model_option", name, folder))
    return source | from_file(context, settings, folder)


def as_arguments(context: typer.Context, given: Given) -> list[str]:
    arguments = []
    for name, value in given.items():
        option = _options(context)[name]
        if isinstance(value, bool):
            arguments += (option.opts if value else option.secondary_opts)[:1]
        else:
            values = value if isinstance(value, list) else [value]
            arguments += [f"{option.opts[0]}={each}" for each in values]
    return arguments


def flag_of(context: typer.Context, name: str) -> str:
    return _options(context)[name].opts[0]


def _options(context: typer.Context) -> Mapping[str, TyperOption]:
    options = (each for each in context.command.params if isinstance(each, TyperOption))
    return {option.name: option for option in options if option.name and option.expose_value}


def _parsed(command: Command, setting: Setting) -> Given:
    line = command.command_line()
    arguments = line.restate(list(_typed(setting, bare=line.is_bare(setting.flag))))
    line.report()
    found = given_flags(command.parse_alone(arguments), ["COMMANDLINE"])
    if len(setting.values) == 1 or all(isinstance(value, list) for value in found.values()):
        return found
    if found.keys() <= _COMMA_LISTS:
        return dict.fromkeys(found, ",".join(setting.values))
    raise ShunterError(f"{setting.flag} takes one value")


def _typed(setting: Setting, *, bare: bool) -> Iterator[str]:
    if bare:
        yield from [setting.flag] * _switch(setting)
    else:
        yield from (f"{setting.flag}={value}" for value in setting.values)


def _switch(setting: Setting) -> bool:
    if (value := " ".join(setting.values).lower()) not in _SWITCHES:
        raise ShunterError(f"{setting.flag} is true or false")
    return _SWITCHES[value]


def _located(name: str, value: bool | str | list[str], folder: Path) -> bool | str | list[str]:
    """A relative path starts at the file. What is not found there may be a name on the hub."""

    def locate(text: str) -> str:
        path = folder / user_path(text)
        certain = name in _PATHS or text.startswith(("./", "../", "~"))
        return str(path) if certain or os.path.exists(path) else text  # noqa: PTH110

    if name == "lora_modules" and isinstance(value, list):
        pairs = (each.partition("=") for each in value)
        return [adapter + equals + (path and locate(path)) for adapter, equals, path in pairs]
    return locate(value) if name in (*_PATHS, *_MAYBE_PATHS) and isinstance(value, str) else value
