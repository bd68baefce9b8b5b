"""Restates a command line in a command's own long flags, before Typer parses it.

Typer would read `-ngl 0` as `-n gl`, knows no flag whose value is optional, and would offer any
flag that looks like an unknown one.
"""

import difflib
import logging
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from typer.core import TyperOption

from shunter import environment
from shunter.cli import foreign
from shunter.cli.adapters import ADAPTER, LORA_MODULES
from shunter.cli.flags import variable_for
from shunter.cli.foreign.rules import OFF, ON, Means, NoEffect, Refused, Takes, Verdict, verdict_on
from shunter.errors import ShunterError
from shunter.settings import no_effect

log = logging.getLogger(__name__)

HELP = ("-h", "--help")
_FLAG = re.compile(r"-[^\s=]+(=.*)?", re.DOTALL)
"""With white space in its name, it is a prompt."""
_LETTER_AND_NUMBER = re.compile(r"(-[a-z])(-?\d+)")


class UsageError(ShunterError):
    pass


@dataclass(slots=True)
class _Given:
    flag: str
    """Its first long spelling."""
    value: str | None
    typed: str
    """What the user wrote, for messages. It holds no value of one of our own flags."""
    translated: bool = False

    def __str__(self) -> str:
        return self.flag if self.value is None else f"{self.flag}={self.value}"


class _Own(NamedTuple):
    flag: str
    option: TyperOption


class CommandLine:
    """Only a command that runs a model takes other servers' flags. Its own always come first."""

    def __init__(self, command: str, options: Iterable[TyperOption]) -> None:
        self._command = command
        self._own = {
            name: _Own(next((each for each in names if each.startswith("--")), name), option)
            for option in options
            for names in (option.opts, option.secondary_opts)
            for name in names
        }
        self._foreign = foreign.FLAGS if "--backend" in self._own else {}
        self._defaults: list[_Given] = []
        self._given: list[_Given] = []
        self._positional: list[str] = []
        self._idle: dict[str, str] = {}
        self._meanings: dict[str, str] = {}

    @property
    def variables(self) -> set[str]:
        """Those that stand for a flag."""
        names = (name for name, own in self._own.items() if own.option.envvar)
        return {variable_for(name) for name in names if name.startswith("--")}

    def is_bare(self, flag: str) -> bool:
        """Whether it is another server's, and takes no value."""
        return flag in self._foreign and self._foreign[flag][0] is Takes.NOTHING

    def restate(self, arguments: Sequence[str]) -> list[str]:
        self._read_negatives()
        rest = deque(arguments)
        while rest:
            argument = rest.popleft()
            if argument == "--":
                self._positional += rest
                break
            if _FLAG.fullmatch(argument):
                self._read_flag(argument, rest)
            else:
                self._positional.append(argument)
        self._check_agreement()
        return [*map(str, (*self._defaults, *self._given)), "--", *self._positional]

    def report(self) -> None:
        for typed, meaning in self._meanings.items():
            log.info("%s is read as %s", typed, meaning)
        for typed, reason in self._idle.items():
            no_effect(typed, reason)

    def _read_negatives(self) -> None:
        """Typer gives `--this/--no-this` one variable, which is the first's."""
        for name, (flag, option) in self._own.items():
            if option.envvar and name in option.secondary_opts and _is_on(name):
                self._defaults.append(_Given(flag, None, variable_for(name)))

    def _read_flag(self, argument: str, rest: deque[str]) -> None:
        name, value = self._split(argument)
        if name in HELP:
            self._given.append(_Given("--help", None, name))
        elif name in self._own:
            flag, option = self._own[name]
            value = _value(name, value, Takes.NOTHING if option.is_flag else Takes.VALUE, rest)
            if verdict := verdict_on(value, foreign.VALUES.get(flag, {})):
                self._obey(verdict, name, value)
                return
            if more := self._rest_of_list(name, rest):
                value = self._joined(name, [value or "", *more])
            self._given.append(_Given(flag, value, name))
            while flag == LORA_MODULES and rest and ADAPTER.fullmatch(rest[0]):
                self._given.append(_Given(flag, rest.popleft(), name))
        elif name in self._foreign:
            takes, rule = self._foreign[name]
            value = _value(name, value, takes, rest)
            self._rest_of_list(name, rest)
            self._obey(rule.judge(value), name, value)
        else:
            raise UsageError(f"`shunter {self._command}` has no flag {name}.{self._hint(name)}")

    def _rest_of_list(self, name: str, rest: deque[str]) -> list[str]:
        """Once a model is named, words after one of vLLM's lists are not more models."""
        words = []
        if name in foreign.LISTS and self._command == "serve" and self._names_model(rest):
            while rest and not rest[0].startswith("-"):
                words.append(rest.popleft())
        return words

    def _joined(self, name: str, values: list[str]) -> str:
        if name == "--api-key":  # As a model's name, a second would be logged.
            raise UsageError(f"{name} takes one key. Name all models before it.")
        self._meanings[" ".join([name, *values])] = f"{name} {','.join(values)}"
        return ",".join(values)

    def _split(self, argument: str) -> tuple[str, str | None]:
        name, equals, value = argument.partition("=")
        if name.startswith("--"):
            name = name.replace("_", "-")  # Both vLLM and llama-server allow these.
        # vLLM sets one key of a flag's JSON as `--flag.key value`.
        if name not in self._foreign and name.partition(".")[0] in self._foreign:
            name = name.partition(".")[0]
        if (match := _LETTER_AND_NUMBER.fullmatch(argument)) and match[1] in self._own:
            return match[1], match[2]
        return name, value if equals else None

    def _obey(self, verdict: Verdict, name: str, value: str | None) -> None:
        typed = f"{name} {value}" if value else name
        match verdict:
            case NoEffect(reason):
                self._idle[name] = reason
            case Refused(reason):
                subject = typed if name in self._own else name  # Another's value can be a secret.
                raise ShunterError(f"{subject} is not supported: {reason}")
            case Means(flags, preset):
                meant = [_meant(each, value, typed) for each in flags.split()]
                if preset:
                    meant = [each for each in meant if each.flag in self._own]
                elif missing := [each.flag for each in meant if each.flag not in self._own]:
                    raise UsageError(
                        f"{name} means {missing[0]}, which `shunter {self._command}` does not take."
                    )
                (self._defaults if preset else self._given).extend(meant)
                self._meanings[typed] = " ".join(str(each).replace("=", " ", 1) for each in meant)

    def _check_agreement(self) -> None:
        """The last of a repeated flag wins, but two names for one setting are easily overlooked."""
        latest: dict[str, _Given] = {}
        for given in self._given:
            earlier, latest[given.flag] = latest.get(given.flag, given), given
            if earlier.value == given.value or self._own[given.flag].option.multiple:
                continue
            if earlier.typed.split()[0] == given.typed.split()[0]:
                continue
            if earlier.translated or given.translated:
                raise ShunterError(
                    f"{earlier.typed} and {given.typed} disagree: both set {given.flag}"
                )
            self._idle[earlier.typed] = f"{given.typed} sets the same, and comes later"

    def _names_model(self, rest: Iterable[str]) -> bool:
        later = (self._own[name] for name, _ in map(self._split, rest) if name in self._own)
        flags = {each.flag for each in self._given} | {each.flag for each in later}
        return bool(self._positional) or "--model" in flags

    def _hint(self, name: str) -> str:
        shown = [each for each, own in self._own.items() if not own.option.hidden]
        spelling = "--" + name.lstrip("-").lower()
        close = difflib.get_close_matches(spelling, shown, n=1, cutoff=0.85)
        return f" Did you mean {close[0]}?" if close else ""


def _meant(flag: str, value: str | None, typed: str) -> _Given:
    name, equals, pattern = flag.partition("=")
    meant = pattern.replace("{}", value or "") if equals else None
    return _Given(name, meant, typed, translated=True)


def _value(name: str, attached: str | None, takes: Takes, rest: deque[str]) -> str | None:
    if takes is Takes.NOTHING and attached is not None:
        raise UsageError(f"{name} takes no value.")
    if takes is Takes.NOTHING or attached is not None:
        return attached
    if takes is Takes.SWITCH:
        return rest.popleft().lower() if rest and rest[0].lower() in (*ON, *OFF, "auto") else "on"
    if not rest:
        raise UsageError(f"{name} needs a value.")
    return rest.popleft()


def _is_on(flag: str) -> bool:
    value = (environment.variable(variable_for(flag)) or "0").lower()
    if value not in (*ON, *OFF, "yes", "no"):
        raise ShunterError(f"{variable_for(flag)} must be true or false")
    return value in (*ON, "yes")
