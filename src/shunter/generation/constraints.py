"""Compiles what a request demands of its answer into token masks, with llguidance."""

import json
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from shunter.backends.step import TokenMask
from shunter.chat import Tokenizer
from shunter.chat.markup import Grammar, ReplyForm
from shunter.chat.markup.allowance import Allowance, request_allowance
from shunter.chat.tools import Schema, Tool
from shunter.errors import RequestError
from shunter.generation import matchers
from shunter.generation.schemas import Restater, faults
from shunter.generation.shapes import Shape
from shunter.generation.trials import Trials

_ANCHOR = "\x02"


class GrammarConstraint:
    """One sequence's place in a grammar. The library releases the GIL while it makes a mask."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._shared = True

    def copy(self) -> "GrammarConstraint":
        self._shared = True
        return GrammarConstraint(self._matcher)

    def mask(self) -> TokenMask:
        mask = np.frombuffer(self._own().compute_bitmask(), np.int32)
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._own().consume_token(token)
        self._check()

    def _own(self) -> LLMatcher:
        """Copied only when the sequence runs: it can take megabytes, and thousands can wait."""
        if self._shared:
            self._matcher, self._shared = self._matcher.deep_copy(), False
        return self._matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(matchers.fault(self._matcher))


class Compiler:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Collection[int]) -> None:
        self._special = {spelling: id_ for id_, spelling in tokenizer.token_pieces.special.items()}
        self._trials = Trials(size, self._special)
        self._vocabulary = _Vocabulary(tokenizer, size, stop_tokens)
        # For as long as a request lasts, since the prompts of a batch often share a shape.
        self._latest: WeakKeyDictionary[Allowance, tuple[object, LLMatcher]] = WeakKeyDictionary()

    def compile(self, form: ReplyForm | None, shape: Shape | None, param: str) -> GrammarConstraint:
        """A tool that is not strict loses the keywords that cannot be enforced, and no others."""
        allowance = request_allowance.get(None) or Allowance()
        with allowance.spending():
            asked = form, repr(shape)
            latest, matcher = self._latest.get(allowance, (None, None))
            allowance.check()
            if matcher and asked == latest:
                return GrammarConstraint(matcher)
            source = _Draft(self._special, self._trials, allowance).source(form, shape, param)
        matcher = matchers.build(self._vocabulary.built(), source)
        if matcher.is_error():
            raise _unenforceable(param, matchers.fault(matcher), param)
        self._latest[allowance] = asked, matcher
        return GrammarConstraint(matcher)


class _Draft:
    """Works out the source of one grammar. What it returns has passed its trial."""

    def __init__(self, special: dict[str, int], trials: Trials, allowance: Allowance) -> None:
        self._special = special
        self._trials = trials
        self._allowance = allowance
        self._patterns: dict[str, list[str]] = {}

    def source(self, form: ReplyForm | None, shape: Shape | None, param: str) -> str:
        tools = form.use.tools.values() if form else ()
        parameters = {tool.name: self._restater(_parameters(tool), tool.strict) for tool in tools}
        answer = None
        if shape and shape.json_ is not None:
            try:
                json.dumps(shape.json_)
            except (TypeError, ValueError) as error:  # From Python, it can hold anything.
                raise _unenforceable(param, str(error), param) from None
            answer = self._restater(shape.json_, True, shape.disable_additional_properties)

        def whole() -> str:
            schemas = {name: restater.restate() for name, restater in parameters.items()}
            shaped = shape.holding(answer.restate()) if shape and answer else shape
            return self._tried(form and _offering(form, schemas), shaped)

        with suppress(ValueError):
            return whole()
        if shape and answer:
            for fault in faults(answer, lambda schema: self._tried(None, shape.holding(schema))):
                raise _unenforceable(param, str(fault), param)
        if form:
            for tool in tools:
                self._mend(form, tool, parameters[tool.name])
        try:
            return whole()
        except ValueError as error:
            raise _unenforceable(param, str(error), param) from None

    def _mend(self, form: ReplyForm, tool: Tool, restater: Restater) -> None:
        def attempt(schema: Schema) -> None:
            self._tried(_offering(form, {tool.name: schema}), None)

        for fault in faults(restater, attempt):
            if tool.strict:
                what = f"The schema of the strict tool {tool.name}"
                raise _unenforceable(what, str(fault), "tools")
            restater.dropped.add(fault.place)

    def _restater(self, schema: Schema, strict: bool, closed: bool = False) -> Restater:
        return Restater(schema, self._allowance, self._patterns, strict=strict, closed=closed)

    def _tried(self, form: ReplyForm | None, shape: Shape | None) -> str:
        """Raises `ValueError` if it does not compile."""
        grammar = Grammar(self._special, self._allowance)
        answer = shape.rule(grammar) if shape else None
        source = grammar.source(form.markup.rule(grammar, form, answer) if form else answer or "")
        if reason := self._trials.fault(source, self._allowance):
            raise ValueError(reason)
        return source


def _parameters(tool: Tool) -> Schema:
    """A tool takes only the arguments that it lists, unless its schema says otherwise."""
    schema = {**tool.parameters, "type": "object"}
    match schema:
        case {"properties": dict(listed), "required": [*required]} if not all(
            isinstance(name, str) and name in listed for name in required
        ):
            return schema
        case {"properties": dict()}:
            return {"additionalProperties": False, **schema}
    return schema


def _offering(form: ReplyForm, schemas: dict[str, Schema]) -> ReplyForm:
    """With only those tools, and those parameters."""
    tools = {
        name: form.use.tools[name].model_copy(update={"parameters": {**schema, "type": "object"}})
        for name, schema in schemas.items()
    }
    return replace(form, use=replace(form.use, tools=tools))


def _unenforceable(what: str, reason: str, param: str) -> RequestError:
    return RequestError(f"{what} cannot be enforced: {reason}", param=param)


class _Vocabulary:
    """Our own pieces in the shape that the library asks for, so both read a token alike."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._stop_tokens = sorted(stop_tokens)
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None
        self._anchor = len(tokenizer.encode(_ANCHOR))

    def built(self) -> LLTokenizer:
        """Built when first needed: it takes about a second."""
        with self._lock:
            if self._built is None:
                self.tokens = [self._tokenizer.token_pieces[token] for token in range(self._size)]
                self.special_token_ids = [
                    t for t in self._tokenizer.token_pieces.special if t < self._size
                ]
                self.eos_token_id = self._stop_tokens[0]
                self._built = LLTokenizer(TokenizerWrapper(self), eos_token=self._stop_tokens)
            return self._built

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of text that the grammar forces. They must spell exactly that text.

        The anchor takes the space that SentencePiece puts in front.
        """
        tokens = self._tokenizer.encode_plain(_ANCHOR + text.decode())[self._anchor :]
        if self._built and b"".join(map(self._tokenizer.token_pieces.__getitem__, tokens)) != text:
            return self._built.greedy_tokenize(text.decode())
        return tokens
