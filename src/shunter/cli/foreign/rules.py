"""What can become of another server's flag: it has no effect, is refused, or means one of ours."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

ON = ("on", "true", "enabled", "1")
OFF = ("off", "false", "disabled", "0")


@dataclass(frozen=True, slots=True)
class NoEffect:
    """Only for a flag whose absence changes no answer and opens nothing to callers."""

    reason: str


@dataclass(frozen=True, slots=True)
class Refused:
    reason: str


@dataclass(frozen=True, slots=True)
class Means:
    flags: str
    """Ours, each as `--name` or `--name=value`. `{}` stands for the value that was given."""
    preset: bool = False
    """They are only defaults, which any other flag overrules."""


Verdict = NoEffect | Refused | Means


class Takes(Enum):
    NOTHING = ""
    VALUE = "="
    SWITCH = "?"
    """`on`, `off`, `auto` or nothing."""


@dataclass(frozen=True, slots=True)
class Rule:
    names: str
    """Separated by spaces. Each ends with the mark of what it `Takes`."""
    verdict: Verdict
    unless: Mapping[str, Verdict] = field(default_factory=dict)
    """Other verdicts, by the values that get them, which spaces separate too."""

    def flags(self) -> Iterator[tuple[str, Takes]]:
        for marked in self.names.split():
            name = marked.rstrip("=?")
            yield name, Takes(marked.removeprefix(name))

    def judge(self, value: str | None) -> Verdict:
        return verdict_on(value, self.unless) or self.verdict


def verdict_on(value: str | None, verdicts: Mapping[str, Verdict]) -> Verdict | None:
    """A number is the same however it is written."""
    spelling = value or ""
    with suppress(ValueError):
        spelling = f"{float(spelling):g}"
    return next((each for values, each in verdicts.items() if spelling in values.split()), None)


# Those that several servers' flags share.
AS_IT_IS = NoEffect("that is what happens anyway")
OWN_KERNELS = NoEffect("the back end chooses its own kernels")
ONE_DEVICE = NoEffect("a model runs wholly on a GPU or on the CPU, as --backend says")
ONE_PROCESS = Refused("one process uses one device; `shunter route` joins several")
NO_CODE = Refused("Shunter runs no code for its callers")
NO_TLS = Refused("Shunter speaks plain HTTP; put a reverse proxy before it for TLS")
NO_PREFIX = Refused("the routes have no prefix; a reverse proxy can add one")
ONE_LOG = NoEffect("the log has one level of detail, and goes to standard error")
ALWAYS_PARSED = NoEffect("tool calls and reasoning are always parsed, as the template writes them")
OWN_ROPE = Refused("RoPE is as the model's files say. To change it, edit a copy of config.json")
OWN_FILES = Refused("a model is as its files say. To change it, edit a copy of them")
OWN_IMAGES = Refused("images are sized as the model's files say, or by a request's `detail`")
NO_VIDEO = NoEffect("no video is read")
DRAFTS = NoEffect("drafts are tuned as the server runs, up to --draft, and never change an answer")
TOKEN = Refused("set HF_TOKEN, which other users cannot see as they can a flag")
