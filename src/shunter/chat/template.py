"""Chat templates, rendered as transformers renders them.

Those that were written for llama.cpp can also change a list, and turn an iterator into JSON. So
every list and dictionary that a template is given is a copy, made for that one render.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from datetime import datetime
from enum import Enum, auto
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from shunter.chat.messages import Framing, Message, Verbatim, leading_system, with_one_system
from shunter.errors import LoadError, RequestError

PLAIN_TEMPLATE = '{{ messages | map(attribute="content") | map("trim") | select | join("\n\n") }}'
"""For a model that has no template of its own."""

QUESTION = Message("user", "probe-question")
"""For trying a template out."""

_PROBE = "probe-content"
_END_OF_FINAL_MESSAGE = "\ufdd2\ufdef\ufdd3"


class _SystemSupport(Enum):
    """Where a template shows system messages. Elsewhere it drops, refuses or moves them."""

    ANYWHERE = auto()
    FIRST = auto()
    NOWHERE = auto()


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        escape: Callable[[str], str],
        marker: str = "",
    ) -> None:
        """`escape` is applied to every string from a caller. Images become `marker`."""
        try:
            self._template = _Environment().from_string(source, globals=dict(special_tokens))
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"The chat template is invalid at line {error.lineno}: {error.message}"
            ) from error
        self.source = source
        self._escape = escape
        self._marker = marker
        # One that is meant for tools can insist on a list of them, or on FireFunction's variables.
        self._insists = False
        self._insists = not (self._try(_PROBE) or self._try(_parts(_PROBE)))
        # Some templates read only strings, some only lists of parts, and some either.
        self._needs_parts = _PROBE not in self._try(_PROBE) and _PROBE in self._try(_parts(_PROBE))
        # Gemma 4's writes a user's images, but takes only the text from a tool's result.
        shown = {"user": self._try(_parts(None, _PROBE)), "tool": self._try_result(_parts(None))}
        self._roles_with_images = {role for role in shown if marker and marker in shown[role]}
        self._system_support = self._probe_system_support()

    def render(self, messages: Sequence[Message], framing: Framing) -> str:
        """System messages must already be placed."""
        if not framing.continue_final_message:
            return self._render(messages, framing)
        *earlier, final = messages
        marked = final.with_parts([*final.parts, _END_OF_FINAL_MESSAGE])
        text, found, _ = self._render([*earlier, marked], framing).rpartition(_END_OF_FINAL_MESSAGE)
        if not found:
            raise RequestError(
                "The chat template does not show the final message, so it cannot be continued",
                param="continue_final_message",
            )
        return text

    def probe(self, messages: Sequence[Message], framing: Framing) -> str:
        """Nothing if the template refuses."""
        try:
            return self._render(self.place_system_text(messages), framing)
        except RequestError:
            return ""

    def _render(self, messages: Sequence[Message], framing: Framing) -> str:
        variables = self._variables(framing.variables)
        variables["add_generation_prompt"] = framing.add_generation_prompt
        variables["messages"] = [
            {"role": m.role, "content": self._content(m), **self._escaped(m.extras)}
            for m in messages
        ]
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            raise RequestError(
                f"The chat template refused the messages: {error}", param="messages"
            ) from error

    def _variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        variables = {"tools": None, "documents": None, **self._escaped(given)}
        if not self._insists:
            return variables
        tools = variables["tools"] or []
        today = datetime.now().strftime("%b %d %Y")
        return {"functions": _to_json(tools), "datetime": today, **variables, "tools": tools}

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if not (message.illustrated or self._needs_parts):
            return str(self._escaped(message.content))
        texts = [self._escaped(part) if isinstance(part, str) else None for part in message.parts]
        if self._needs_parts or message.role in self._roles_with_images:
            return _parts(*texts)
        return "".join(self._marker if text is None else text for text in texts)

    def _escaped(self, value: Any) -> Any:
        """A deep copy. Callers in Python can give any kind of collection."""
        if isinstance(value, str):
            return value if isinstance(value, Verbatim) else self._escape(value)
        if isinstance(value, Mapping):
            return {self._key(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._escaped, value))
        if isinstance(value, Sequence | Set):
            return [self._escaped(item) for item in value]
        return value

    def _key(self, key: Any) -> Any:
        """Qwen3-Coder's template makes tags of keys. Those that templates look up are words."""
        if isinstance(key, str) and not key.isidentifier():
            return self._escape(f"<{key}>")[1:-1]
        return self._escaped(key)

    def place_system_text(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Puts system text where the template will show it, and as near as it can to its place."""
        if self._system_support is _SystemSupport.ANYWHERE:
            return messages
        messages = with_one_system(messages)
        if self._system_support is _SystemSupport.FIRST or not leading_system(messages):
            return messages
        system, *others = messages
        if others and others[0].role == "user":
            return [others[0].after(system.content), *others[1:]]
        return [Message("user", system.content), *others]

    def _probe_system_support(self) -> _SystemSupport:
        first, second, late = (Message("system", f"probe-{n}") for n in range(3))
        question, answer = QUESTION, Message("assistant", "probe-answer")
        text = self._showing_all([first, second, question, answer, late, question])
        if late.content in text.partition(answer.content)[2]:
            return _SystemSupport.ANYWHERE
        if self._showing_all([first, question, answer, question]):
            return _SystemSupport.FIRST
        return _SystemSupport.NOWHERE

    def _try(self, content: object, *later: object) -> str:
        """What the template makes of a user's message and any `later` ones. Empty if it refuses."""
        messages = [{"role": "user", "content": content}, *later]
        try:
            return self._template.render(self._variables({}), messages=messages)
        except Exception:
            return ""

    def _try_result(self, content: object) -> str:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        result = {"role": "tool", "content": content, "tool_call_id": call["id"]}
        return self._try(_PROBE, {"role": "assistant", "content": "", "tool_calls": [call]}, result)

    def _showing_all(self, messages: Sequence[Message]) -> str:
        """Nothing if the template refuses, or leaves a message out."""
        try:
            text = self._render(messages, Framing())
        except RequestError:
            return ""
        return text if all(message.content in text for message in messages) else ""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(SandboxedEnvironment):
    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja judges by type and name alone, yet slowly, and anew for every message."""
        key = type(obj), attr
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _parts(*texts: str | None) -> list[dict[str, str]]:
    """None stands for an image."""
    return [{"type": "image"} if text is None else {"type": "text", "text": text} for text in texts]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
