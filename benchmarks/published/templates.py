"""Holds Shunter's parsers and grammars to the chat templates that llama.cpp has collected.

A template writes earlier calls and thoughts as its model does, so what it writes must be read back.
Only Gemma 4's vocabulary is in the tree. Each template is also tried with two stand-ins, in which
its tags are special tokens and plain text. Then it takes an agent's session in each dialect.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.published import sessions
from shunter.chat import Caller, ChatSettings, Detokenizer, Prompt, Prompter
from shunter.chat.markup import Kind, ReplyForm, ReplyParser, merged
from shunter.chat.markup.form import Opening
from shunter.chat.messages import Framing, Message
from shunter.checkpoints import Vocabulary, dummy_checkpoint, open_vocabulary
from shunter.errors import RequestError
from shunter.generation.constraints import Compiler
from shunter.tasks import TextGeneration

Call = tuple[str, dict[str, Any]]

QUESTION, THOUGHT, ANSWER, RESULT = "Which way?", "Let me ponder.", "Go north.", "It is done."
ASKED = [{"role": "user", "content": QUESTION}]
TYPES = {
    "code": "string",
    "count": "integer",
    "digits": "string",
    "flag": "boolean",
    "legs": "array",
    "ratio": "number",
    "where": "object",
}
PROPERTIES = {key: {"type": name, "description": key} for key, name in TYPES.items()}
TOOLS = [
    {"name": "plan_trip", "description": "Plans", "parameters": {"properties": PROPERTIES}},
    {"name": "clock.now-2", "description": "Tells the time"},
]
PLAIN: list[Call] = [("plan_trip", {"code": "a b", "count": 2}), ("plan_trip", {"digits": "10"})]
AWKWARD: list[Call] = [
    (
        "plan_trip",
        {
            "code": 'if a < b && c:\n\tprint("it\'s", \'C:\\new\', {"é🚂": [1]}) ',
            "count": -3,
            "digits": "10",
            "flag": False,
            "legs": ["a, b", 1, True, [], {"to": "x"}],
            "ratio": 0.5,
            "where": {"near": {"town": "Oslo", "zip": None}},
        },
    ),
    ("clock.now-2", {}),
    ("plan_trip", {"code": "", "digits": "null"}),
]
SCHEMAS: dict[str, dict[str, Any] | None] = {
    "no parameters": None,
    "empty": {},
    "no properties": {"type": "object"},
    **{
        name: {"type": "object", "properties": {"the_key": schema}, "$defs": {"A": {"enum": [1]}}}
        for name, schema in {
            "no description": {"type": "string"},
            "no type": {},
            "true": True,
            "type list": {"type": ["string", "null"]},
            "anyOf": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            "oneOf": {"oneOf": [{"const": 1}, {"type": "object"}]},
            "$ref": {"$ref": "#/$defs/A"},
            "no items": {"type": "array"},
            "tuple": {"type": "array", "items": [{"type": "string"}]},
            "item type list": {"type": "array", "items": {"type": ["string", "integer"]}},
            "map": {"type": "object", "additionalProperties": True},
            "nested": {"type": "object", "properties": {"a": {"type": "array", "items": {}}}},
            "enum of numbers": {"type": "integer", "enum": [1, 2], "default": 1},
            "null description": {"type": "string", "description": None},
        }.items()
    },
    "keyword as a name": {
        "type": "object",
        "properties": {"description": {"type": "string", "description": "the_key"}},
    },
}
TAG = re.compile(r"<[|｜][^<>\s]*>|<[^<>\s]*[|｜]>|</?[\w:]+>|\[/?[A-Z_]{4,}\]|｜DSML｜")
UNMENTIONED = {"LFM2": ["<|tool_call_start|>", "<|tool_call_end|>"]}
"""Tokens that the real vocabularies have, and some of their templates do not mention."""


class Trial:
    """One template with one vocabulary. Each check says whether it passed."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        settings = ChatSettings(source)
        self.prompter = Prompter(vocabulary, TextGeneration(), 100_000, settings=settings)
        self.tokenizer = self.prompter.tokenizer
        self.format = self.prompter.conventions.format_name

    def own_calls(self) -> bool:
        """The bare template's call is read, or else the model is taught one that is."""
        made = self._prompt(ASKED)
        if '<tool_call>\n{"name": "TOOL_NAME"' in self._text(made):
            reply = f'<tool_call>\n{{"name": "plan_trip", "arguments": {json.dumps(PLAIN[0][1])}}}'
            listed_once = self._text(made).count("Tells the time") == 1
            return listed_once and self._calls(made, f"{reply}\n</tool_call>") == PLAIN[:1]
        name, arguments = PLAIN[0]
        call = {
            "id": "abcdefghi",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        asked = [Message("user", QUESTION)]
        prompt, whole = (
            self.prompter.template.probe(messages, Framing(len(messages) == 1))
            for messages in (asked, [*asked, Message("assistant", "", {"tool_calls": [call]})])
        )
        turn = whole.removeprefix(prompt).rpartition(QUESTION)[2]
        return name not in turn or self._calls(made, turn) == PLAIN[:1]

    def histories(self) -> bool:
        """Awkward calls come back out of a history as they went in."""
        made = self._prompt(ASKED)
        return all(self._calls(made, turn) == calls for turn, calls in self._turns(AWKWARD))

    def grammar(self) -> bool:
        """A strict grammar admits the calls as they are written, and may end after them."""
        strict = [{**tool, "strict": True} for tool in TOOLS]
        made = self._prompt(ASKED, strict, tool_choice="required")
        form, end = _form(made), min(self.prompter.vocabulary.stop_tokens)
        start = Compiler(self.tokenizer, self.tokenizer.size, [end]).compile(form, None, "tools")
        thought = form.markup.end_of_thought if form.opening is Opening.THINKING else ""

        def admitted(reply: str) -> Iterator[str]:
            constraint, tokens = start.copy(), self.tokenizer.encode(thought + reply)
            for count, token in enumerate([*tokens, end]):
                mask = np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")
                if mask[end]:
                    yield self.tokenizer.decode(tokens[:count], skip_special_tokens=False)
                if token == end or not mask[token]:
                    return
                constraint.advance(token)

        # The turn can begin with a role or an empty thought, and goes on beyond the reply.
        return all(
            any(
                self._calls(made, reply) == calls
                for skipped in range(turn.index(calls[0][0]))
                for reply in admitted(turn[skipped:])
            )
            for turn, calls in self._turns(PLAIN)
        )

    def thoughts(self) -> bool:
        """Where the template writes a thought, that is told from the answer."""
        made = self._prompt(ASKED, [], enable_thinking=True)
        fields = dict.fromkeys(("reasoning", "reasoning_content", "thinking", "thought"), THOUGHT)
        whole = self.prompter.template.probe(
            [Message("user", QUESTION), Message("assistant", ANSWER, fields)],
            Framing(False, variables={"enable_thinking": True}),
        )
        turn = whole.rpartition(QUESTION)[2]
        if THOUGHT not in turn:
            return True
        opening = self._text(made).rpartition(QUESTION)[2].rstrip()
        reply = turn[: turn.index(ANSWER) + len(ANSWER)].removeprefix(opening)
        if _form(made).opening is Opening.THINKING:
            reply = reply[reply.index(THOUGHT) :]
        expected = [(Kind.REASONING, THOUGHT), (Kind.TEXT, ANSWER)]
        return self._parsed(_form(made), reply) == expected

    def schemas(self) -> bool:
        for schema in SCHEMAS.values():
            tool = {"name": "the_tool"} | ({} if schema is None else {"parameters": schema})
            text = self._text(self._prompt(ASKED, [tool, TOOLS[0]]))
            if any(word in str(tool) and word not in text for word in ("the_tool", "the_key")):
                return False
        return True

    def _turns(self, calls: list[Call]) -> Iterator[tuple[str, list[Call]]]:
        """The calls in a history: together, or singly where the template takes one at a time."""
        made = [
            {"id": f"call_{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for n, (name, arguments) in enumerate(calls)
        ]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": RESULT} for c in made]
        history = [*ASKED, {"role": "assistant", "tool_calls": made}, *results]
        prompt, whole = (self._text(self._prompt(messages)) for messages in (ASKED, history))
        turn, *later = whole.removeprefix(prompt).rpartition(QUESTION)[2].split(RESULT)
        if len(calls) > 1 and "digits" in "".join(later):
            for call in calls:
                yield from self._turns([call])
        else:
            for terminator in self.prompter.conventions.markup.terminators:
                turn = turn.partition(terminator)[0]
            yield turn, calls

    def _prompt(self, messages: Any, tools: Any = TOOLS, **fields: Any) -> Prompt:
        body = {"messages": messages, "tools": [{"function": tool} for tool in tools], **fields}
        return self.prompter.read(body, Caller(), chat=True)[0]

    def _text(self, prompt: Prompt) -> str:
        return self.tokenizer.decode(prompt.tokens, skip_special_tokens=False)

    def _calls(self, prompt: Prompt, reply: str) -> list[Call]:
        fragments = self._parsed(replace(_form(prompt), opening=Opening.MAY_THINK), reply)
        names = [text for kind, text in fragments if kind is Kind.CALL]
        arguments = [json.loads(text) for kind, text in fragments if kind is Kind.ARGUMENTS]
        return list(zip(names, arguments, strict=True))

    def _parsed(self, form: ReplyForm, reply: str) -> list[tuple[Kind, str]]:
        """Nothing unless it reads alike whole, by character and by token."""

        def parse(pieces: Sequence[str]) -> list[tuple[Kind, str]]:
            parser = ReplyParser(form)
            fragments = [fragment for piece in pieces for fragment in parser.push(piece)]
            return list(merged(fragments + parser.finish(cut=False)))

        detokenizer = Detokenizer(self.tokenizer.token_pieces, markers=form.marker_tokens)
        pieces = list(map(detokenizer.push, self.tokenizer.encode(reply)))
        text = "".join(pieces)
        return parse(pieces) if parse(pieces) == parse([text]) == parse(text) else []


CHECKS: Sequence[Callable[[Trial], bool]] = (
    Trial.own_calls,
    Trial.histories,
    Trial.grammar,
    Trial.thoughts,
    Trial.schemas,
)


def _form(prompt: Prompt) -> ReplyForm:
    if prompt.form is None:
        raise ValueError("the reply has no parser")
    return prompt.form


def _vocabularies(path: Path, tree: Path) -> Iterator[tuple[str, Vocabulary]]:
    base = dummy_checkpoint({"vocab_size": 300}).vocabulary()
    known = [t for family, tokens in UNMENTIONED.items() if family in path.name for t in tokens]
    for name, tags in (("plain", []), ("special", TAG.findall(path.read_text()))):
        tokenizer = Tokenizer.from_str(base.tokenizer.to_str())
        tokenizer.add_special_tokens(sorted({*known, *tags}))
        yield name, replace(base, tokenizer=tokenizer)
    if "gemma-4" in path.name:
        yield "real", _gemma(tree)


@cache
def _gemma(tree: Path) -> Vocabulary:
    return open_vocabulary(tree / "models" / "ggml-vocab-gemma-4.gguf")


def _failures(trial: Trial) -> Iterator[str]:
    for check in CHECKS:
        try:
            if not check(trial):
                yield check.__name__
        except (RequestError, ValueError) as error:
            yield f"{check.__name__} ({error})"


def report(tree: Path) -> bool:
    """Prints a line for each template, and the counts. True if all of them pass."""
    logging.getLogger("shunter.chat.markup").setLevel(logging.ERROR)
    formats: Counter[str] = Counter()
    failed = 0
    for path in sorted((tree / "models" / "templates").glob("*.jinja")):
        trials = {name: Trial(path.read_text(), v) for name, v in _vocabularies(path, tree)}
        faults = [f"{fault} [{name}]" for name, t in trials.items() for fault in _failures(t)]
        chosen = trials["special"]
        vocabulary, settings = chosen.prompter.vocabulary, chosen.prompter.settings
        faults += sessions.failures(
            Prompter(vocabulary, TextGeneration(), 100_000, finds_branches=True, settings=settings)
        )
        formats[chosen.format] += 1
        failed += bool(faults)
        thinks = "thoughts" if chosen.prompter.conventions.markup.end_of_thought else ""
        verdict = f"FAILS {', '.join(faults)}" if faults else "ok"
        print(f"{path.stem:48} {chosen.format:15} {thinks:9} {verdict}")
    total, generic = formats.total(), formats.pop("generic", 0)
    print(
        f"{total} templates: {total - generic} in {len(formats)} formats of their own, "
        f"{generic} with the generic prompt, {failed} failing"
    )
    return total > 0 and not failed
