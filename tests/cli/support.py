"""A `shunter` command that runs to its end, and what `serve` makes of its flags."""

import os
import re
import shlex
import subprocess
from types import SimpleNamespace
from typing import Annotated

import typer
from typer.testing import CliRunner

from shunter.chat import ChatSettings
from shunter.cli import options, requests
from shunter.cli.command import Command
from shunter.cli.flags import flag, takes
from shunter.http.settings import ServerSettings
from shunter.settings import Settings
from tests.support.server import SHUNTER


def shunter(*arguments, typed="", env=None, prelude=""):
    command = [*SHUNTER[:-1], f"{prelude}\n{SHUNTER[-1]}", *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, input=typed, env=environment, capture_output=True, text=True, timeout=120
    )


def idle_flags(log):
    return set(re.findall(r"(?<!\S)(-\S+) has no effect", log))


def read(line, **env):
    parsed, app = [], typer.Typer(rich_markup_mode=None)

    @app.command("serve", cls=Command)
    @takes(
        settings=options.model_settings,
        server=options.server_settings,
        chat=requests.chat_settings,
        defaults=requests.RequestDefaults,
    )
    def command(
        settings: Settings,
        server: ServerSettings,
        chat: ChatSettings,
        defaults: requests.RequestDefaults,
        name: Annotated[str | None, flag("--served-model-name", "--alias")] = None,
    ):
        fields = defaults.as_fields()
        parsed.append(
            SimpleNamespace(settings=settings, server=server, chat=chat, fields=fields, name=name)
        )

    result = CliRunner().invoke(app, shlex.split(line), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return parsed[0]


def parse(line, **env):
    return read(line, **env).settings
