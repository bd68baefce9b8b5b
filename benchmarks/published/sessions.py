"""An agent's session, in each dialect's words, and what of each prompt a hybrid could resume."""

from collections.abc import Callable, Iterator
from os.path import commonprefix
from typing import Any, NamedTuple

from shunter.backends.step import BLOCK_SIZE
from shunter.chat import Caller, ChatInput, Prompt, Prompter
from shunter.protocols.anthropic import MessagesRequest
from shunter.protocols.openai.chat import ChatCompletionRequest
from shunter.protocols.openai.common import WireRequest
from shunter.protocols.responses import ResponsesRequest
from shunter.validation import Json, validate

TURNS, ROUNDS = 2, 2
SLACK = 64
"""Tokens that two prompts may have in common, and that are computed twice."""
_TOOL = {"name": "read", "description": "Reads a file"}
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


class Step(NamedTuple):
    kind: str
    """A role, or "call"."""
    text: str
    number: int


def _history(reminders: bool) -> Iterator[list[Step]]:
    """The conversation, at each point where the model is asked."""
    steps: list[Step] = []

    def add(*kinds: str) -> None:
        for kind in kinds:
            if reminders or kind != "system" or not steps:
                calls = sum(step.kind == "call" for step in steps) + (kind == "call")
                steps.append(
                    Step(kind, f"{len(steps)} is a {kind} text." + " And more." * 9, calls)
                )

    add("system")
    for _ in range(TURNS):
        add("user", "system")
        yield list(steps)
        for _ in range(ROUNDS):
            add("call", "tool", "system")
            yield list(steps)
        add("assistant")


def _chat(step: Step) -> list[Json]:
    id_, thought = f"call{step.number:05}", {"reasoning_content": f"I think that {step.text}"}
    match step.kind:
        case "call":
            call = {"id": id_, "function": {"name": "read", "arguments": '{"path": "a"}'}}
            return [{"role": "assistant", "tool_calls": [call], **thought}]
        case "tool":
            return [{"role": "tool", "tool_call_id": id_, "content": step.text}]
    return [
        {"role": step.kind, "content": step.text, **(thought if step.kind == "assistant" else {})}
    ]


def _responses(step: Step) -> list[Json]:
    id_, text = f"call{step.number:05}", f"I think that {step.text}"
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]}
    match step.kind:
        case "call":
            call = {"call_id": id_, "name": "read", "arguments": '{"path": "a"}'}
            return [thought, {"type": "function_call", **call}]
        case "tool":
            return [{"type": "function_call_output", "call_id": id_, "output": step.text}]
    return [thought] * (step.kind == "assistant") + [{"role": step.kind, "content": step.text}]


def _messages(step: Step) -> list[Json]:
    id_, text = f"call{step.number:05}", {"type": "text", "text": step.text}
    thought = {"type": "thinking", "thinking": f"I think that {step.text}"}
    match step.kind:
        case "call":
            call = {"type": "tool_use", "id": id_, "name": "read", "input": {"path": "a"}}
            return [{"role": "assistant", "content": [thought, call]}]
        case "tool":
            result = {"type": "tool_result", "tool_use_id": id_, "content": step.text}
            return [{"role": "user", "content": [result]}]
    return [{"role": step.kind, "content": [thought] * (step.kind == "assistant") + [text]}]


class _Dialect(NamedTuple):
    request: type[WireRequest]
    field: str
    items: Callable[[Step], list[Json]]
    rest: dict[str, Any]


_FUNCTION = {**_TOOL, "parameters": _SCHEMA}
_THINKING = {"max_tokens": 9, "thinking": {"type": "adaptive"}}
DIALECTS = (
    _Dialect(
        ChatCompletionRequest,
        "messages",
        _chat,
        {"tools": [{"type": "function", "function": _FUNCTION}]},
    ),
    _Dialect(ResponsesRequest, "input", _responses, {"tools": [{"type": "function", **_FUNCTION}]}),
    _Dialect(
        MessagesRequest,
        "messages",
        _messages,
        {"tools": [{**_TOOL, "input_schema": _SCHEMA}], **_THINKING},
    ),
)


def _prompts(
    prompter: Prompter, dialect: _Dialect, *, reminders: bool
) -> Iterator[tuple[list[Step], Prompt]]:
    for steps in _history(reminders):
        items = [item for step in steps for item in dialect.items(step)]
        request = validate(dialect.request, {dialect.field: items, **dialect.rest}).typed
        assert isinstance(request, ChatInput)
        yield steps, prompter.chat(request, Caller())


def failures(prompter: Prompter) -> Iterator[str]:
    for check in reminders_stay, branches_are_foreseen:
        if not check(prompter):
            yield check.__name__


def reminders_stay(prompter: Prompter) -> bool:
    """Questions, results and later system messages are shown in the order in which they came."""
    for dialect in DIALECTS:
        for steps, prompt in _prompts(prompter, dialect, reminders=True):
            text = prompter.tokenizer.decode(prompt.tokens, skip_special_tokens=False)
            places = [
                text.find(step.text)
                for step in steps[1:]
                if step.kind in ("user", "tool", "system")
            ]
            if -1 in places or places != sorted(places):
                return False
    return True


def branches_are_foreseen(prompter: Prompter) -> bool:
    """Each prompt parts from the earlier ones just after a place where one of them keeps state."""
    for dialect in DIALECTS:
        for reminders in False, True:
            earlier: list[Prompt] = []
            for _, prompt in _prompts(prompter, dialect, reminders=reminders):
                common = resumed = 0
                for other in earlier:
                    shared = len(commonprefix([other.tokens, prompt.tokens]))  # noqa: RUF071
                    kept = (at - at % BLOCK_SIZE for at in (*other.branches, len(other.tokens) - 1))
                    common = max(common, shared)
                    resumed = max([resumed, *(at for at in kept if at <= shared)])
                if common - resumed > SLACK:
                    return False
                earlier.append(prompt)
    return True
