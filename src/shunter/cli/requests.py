"""Flags that say how requests are read: the chat template, and defaults for their fields."""

import json
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from shunter.chat import ChatSettings
from shunter.chat.inputs import UNLIMITED
from shunter.cli.flags import flag
from shunter.errors import RequestError, ShunterError
from shunter.generation.options import RANDOM_SEEDS
from shunter.sampling import Sampling
from shunter.validation import validate

_chat = partial(flag, rich_help_panel="Requests")
_default = partial(flag, rich_help_panel="Defaults, for requests that give none")


def chat_settings(
    chat_template: Annotated[
        str | None,
        _chat(
            "--chat-template",
            "--chat-template-file",
            metavar="FILE|JINJA",
            help="A template to use instead of the model's.",
        ),
    ] = None,
    chat_template_kwargs: Annotated[
        str,
        _chat(
            "--chat-template-kwargs",
            "--default-chat-template-kwargs",
            metavar="JSON",
            help="Variables for the template. A request's own win.",
        ),
    ] = "{}",
    no_context_management: Annotated[
        bool, _chat("--no-context-management", help="Refuse long chats instead of shortening them.")
    ] = False,
    think: Annotated[
        bool | None, _chat("--think/--no-think", help="Reason or not, unless a request says.")
    ] = None,
    reasoning_effort: Annotated[
        str | None,
        _chat("--reasoning-effort", metavar="LEVEL", help="Of requests that give none."),
    ] = None,
) -> ChatSettings:
    variables = _variables(chat_template_kwargs)
    effort = None if reasoning_effort == "default" else reasoning_effort
    if effort and think is None:
        think = effort != "none"
    named = {"enable_thinking": think, "reasoning_effort": None if effort == "none" else effort}
    for name, value in named.items():
        if value is not None and variables.setdefault(name, value) != value:
            raise ShunterError(f"--chat-template-kwargs and another flag disagree about {name}")
    template = _template(chat_template) if chat_template else None
    return ChatSettings(template, not no_context_management, variables)


def _template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        is_name = isinstance(error, FileNotFoundError) and not set(given) & set("./")
        advice = ". Shunter has no templates by name. Leave it out to use the model's own" * is_name
        raise ShunterError(f"cannot read the chat template: {error}{advice}") from error


def _variables(text: str) -> dict[str, Any]:
    try:
        variables = json.loads(text)
    except ValueError as error:
        raise ShunterError(f"--chat-template-kwargs is not valid JSON: {error}") from None
    if not isinstance(variables, dict):
        raise ShunterError("--chat-template-kwargs must be a JSON object")
    return variables


_FIELDS = {
    "temp": "temperature",
    "typical": "typical_p",
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "reasoning_budget": "thinking_token_budget",
}
"""Those that requests name otherwise than llama-server's flags do."""


@dataclass(frozen=True, slots=True)
class RequestDefaults:
    temp: Annotated[
        float | None, _default("--temp", "--temperature", help="0 takes the likeliest token.")
    ] = None
    top_k: Annotated[int | None, _default("--top-k", help="0 is off.")] = None
    top_p: Annotated[float | None, _default("--top-p", help="1 is off.")] = None
    min_p: Annotated[float | None, _default("--min-p", help="0 is off.")] = None
    typical: Annotated[float | None, _default("--typical", "--typical-p", help="1 is off.")] = None
    repeat_penalty: Annotated[
        float | None,
        _default("--repeat-penalty", "--repetition-penalty", help="It counts the prompt too."),
    ] = None
    presence_penalty: Annotated[float | None, _default("--presence-penalty", help="0 is off.")] = (
        None
    )
    frequency_penalty: Annotated[
        float | None, _default("--frequency-penalty", help="0 is off.")
    ] = None
    seed: Annotated[
        int | None, _default("--seed", min=-1, max=2**53, help="-1 is random, as none is.")
    ] = None
    n_predict: Annotated[
        int | None,
        _default("--n-predict", "--predict", "-n", min=UNLIMITED, help="-1 is all that fits."),
    ] = None
    reasoning_budget: Annotated[
        int | None,
        _default("--reasoning-budget", min=UNLIMITED, help="Tokens of a thought; -1 is any."),
    ] = None

    def __post_init__(self) -> None:
        if self.n_predict == 0:
            raise ShunterError("--n-predict must be positive, or -1 for all that fits")
        for each in fields(self):
            try:
                validate(Sampling, {_FIELDS.get(each.name, each.name): getattr(self, each.name)})
            except RequestError as error:
                reason = str(error).partition(": ")[2]
                raise ShunterError(f"--{each.name.replace('_', '-')}: {reason}") from None

    def as_fields(self) -> dict[str, float]:
        given = {
            _FIELDS.get(each.name, each.name): getattr(self, each.name) for each in fields(self)
        }
        if self.seed in RANDOM_SEEDS:
            del given["seed"]
        return {name: value for name, value in given.items() if value is not None}
