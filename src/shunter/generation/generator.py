"""Makes generations for a running model."""

import hashlib
import random
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from shunter.chat import Caller, ChatSettings, Prompt, Prompter
from shunter.chat.markup import ReplyForm
from shunter.chat.markup.form import Opening
from shunter.chat.prompter import OpenedImages
from shunter.engine import Request
from shunter.engine.request import Constraint, Media
from shunter.errors import LoadError, RequestError, unsupported
from shunter.generation.choice import Choice
from shunter.generation.constraints import Compiler, GrammarConstraint
from shunter.generation.generation import MAX_SEQUENCES, Generation, check_logprobs
from shunter.generation.options import ChatRequest, GenerationOptions, InfillRequest, TypedRequest
from shunter.generation.thinking import ThinkingBudget
from shunter.sampling import BAN, Sampling
from shunter.tasks import TextGeneration
from shunter.validation import validate

if TYPE_CHECKING:  # The router reads requests too, and must not load the kernels.
    from shunter.runtime import Runtime

_NO_PENALTY = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


class Generator:
    """Safe to share between threads."""

    def __init__(
        self,
        runtime: "Runtime",
        chat: ChatSettings | None = None,
        defaults: Mapping[str, float] | None = None,
    ) -> None:
        """`defaults` for request fields replace the family's."""
        self._engine = engine = runtime.engine
        self._tower = runtime.tower
        self._adapters = runtime.adapters
        if not isinstance(task := runtime.model.task, TextGeneration):
            raise LoadError(f"{runtime.settings.model} generates no text: use `shunter serve`")
        self.task = replace(task, sampling={**task.sampling, **(defaults or {})})
        vocabulary, plan = runtime.checkpoint.vocabulary(), runtime.model.plan
        self.prompter = Prompter(
            vocabulary,
            self.task,
            engine.context,
            slides=engine.slides,
            finds_branches=engine.limits.prefix_caching and bool(plan.recurrent or plan.window),
            settings=chat,
            image_reader=runtime.image_reader,
        )
        self._token_pieces = self.prompter.tokenizer.token_pieces
        added, markers = self._token_pieces.added, self.prompter.conventions.terminators
        terminators = {added[marker] for marker in markers if marker in added}
        self._stop_tokens = vocabulary.stop_tokens | terminators
        self._compiler = Compiler(self.prompter.tokenizer, engine.vocab_size, self._stop_tokens)
        identity = (
            runtime.fingerprint,
            sorted(self.task.sampling.items()),
            replace(self.prompter.settings, template=self.prompter.template.source),
        )
        self.fingerprint = "fp_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        """The runtime's, and all else that shapes an answer."""

    def prepare(
        self, request: TypedRequest, caller: Caller, images: OpenedImages | None = None
    ) -> Generation:
        """It opens a chat's images, unless they are given."""
        if isinstance(request, ChatRequest):
            return self.continuing([self.prompter.chat(request, caller, images)], request)
        if isinstance(request, InfillRequest):
            return self.continuing([self.prompter.infill(request, caller)], request)
        return self.continuing(self.prompter.raw(request, caller), request)

    def continuing(self, prompts: Sequence[Prompt], options: GenerationOptions) -> Generation:
        adapter = self._adapters.find(options.model)
        self._check(prompts, options)
        sampling = self._sampling(options, max(len(p.tokens) + p.max_tokens for p in prompts))
        seed = self._or_default(options, "seed")
        seed = secrets.randbits(64) if seed is None else seed % 2**64
        stop_tokens = frozenset(options.stop_token_ids)
        if options.skip_special_tokens and not prompts[0].form:
            stop_tokens |= self._special_tokens(options.stop)
        if not options.ignore_eos:
            stop_tokens |= self._stop_tokens | prompts[0].stop_tokens
        if options.min_tokens and len(stop_tokens) >= self._engine.vocab_size:
            raise RequestError(
                "min_tokens needs a token that does not stop", param="stop_token_ids"
            )
        choices: list[Choice] = []
        # Only raw prompts come several at a time, and none of them has a form.
        constraint = self._constraint(prompts[0].form, options)
        for prompt in prompts:
            for choice in range(options.n):
                request = Request(
                    prompt.tokens or [self._random_token(seed, choice)],
                    prompt.max_tokens,
                    sampling,
                    seed=seed,
                    choice=choice,
                    stop_tokens=stop_tokens,
                    min_tokens=min(options.min_tokens, prompt.max_tokens),
                    scope=prompt.scope,
                    adapter=adapter,
                    media=self._media(prompt),
                    constraint=self._budgeted(constraint and constraint.copy(), prompt, options),
                    score_prompt=options.echo and options.logprobs is not None,
                    branches=prompt.branches,
                )
                choices.append(Choice(len(choices), request, prompt, options, self._token_pieces))
        generation = Generation(self._engine, prompts, options, choices)
        check_logprobs([generation])
        return generation

    def _or_default(self, options: GenerationOptions, name: str) -> int | None:
        """A request that asks for a random seed has none either, but does not get the default."""
        value = getattr(options, name)
        default = self.task.sampling.get(name)
        return value if name in options.model_fields_set or default is None else int(default)

    def _special_tokens(self, stops: Sequence[str]) -> set[int]:
        """Those that are given as stop strings, as editors do. The text would never show them."""
        pieces, size = self._token_pieces, self._engine.vocab_size
        tokens = (pieces.added.get(stop, size) for stop in stops)
        return {token for token in tokens if token < size and token in pieces.special}

    def _constraint(
        self, form: ReplyForm | None, options: GenerationOptions
    ) -> GrammarConstraint | None:
        param, shape = next(iter(options.shapes().items()), ("tool_choice", None))
        if not (shape or (form and form.use.enforced)):
            return None
        for name in ("ignore_eos", "min_tokens"):
            if getattr(options, name):
                raise RequestError(f"{name} cannot be used with {param}", param=name)
        if not self._stop_tokens:
            raise RequestError(f"{param} needs a model that has an end token", param=param)
        return self._compiler.compile(form, shape, param)

    def _budgeted(
        self, grammar: Constraint | None, prompt: Prompt, options: GenerationOptions
    ) -> Constraint | None:
        """A constraint costs speculation, so none is added for a budget that cannot be reached."""
        form, budget = prompt.form, self._or_default(options, "thinking_token_budget")
        if not (form and form.markup.end_of_thought and form.opening is not Opening.ANSWERING):
            return grammar
        # An ending of plain text follows a line break, where no tokenizer adds a space to it.
        encode = self.prompter.tokenizer.encode
        ending = encode("\n" + form.markup.end_of_thought)[len(encode("\n")) :]
        if budget is None or not 0 <= budget < prompt.max_tokens - len(ending):
            return grammar
        return ThinkingBudget(
            budget, ending, form, self._token_pieces, grammar, self._engine.vocab_size
        )

    def _media(self, prompt: Prompt) -> list[Media]:
        if not self._tower:
            return []
        encode = self._tower.encode
        return [
            Media(image.digest, spans, partial(encode, image), image.tiling.columns)
            for image, spans in prompt.images
        ]

    def _sampling(self, options: GenerationOptions, length: int) -> Sampling:
        given = options.model_fields_set & Sampling.model_fields.keys()
        defaults = {name: value for name, value in self.task.sampling.items() if name not in given}
        asked = {name: getattr(options, name) for name in given}
        asked["logit_bias"] = dict.fromkeys(self.task.suppressed_tokens, BAN) | options.logit_bias
        sampling = validate(Sampling, defaults).model_copy(update=asked)
        if not 0 <= options.repeat_last_n < length:
            return sampling
        unpenalised = sampling.model_copy(update=_NO_PENALTY)
        if options.repeat_last_n and dict(sampling) != dict(unpenalised):
            raise unsupported("repeat_last_n", "penalties count every token, as with -1")
        return unpenalised

    def _random_token(self, seed: int, choice: int) -> int:
        return random.Random(f"{seed}/{choice}").randrange(self._engine.vocab_size)

    def _check(self, prompts: Sequence[Prompt], options: GenerationOptions) -> None:
        if len(prompts) * options.n > MAX_SEQUENCES:
            raise RequestError(f"Prompts times n must be at most {MAX_SEQUENCES}", param="n")
        reads_only = options.echo or options.can_only_read
        if not reads_only and any(prompt.max_tokens == 0 for prompt in prompts):
            raise RequestError("max_tokens must be at least 1 without echo", param="max_tokens")
        thinks = any(p.form and p.form.markup.end_of_thought for p in prompts)
        if thinks and options.reasoning_format not in ("auto", "deepseek"):
            raise unsupported("reasoning_format", "a thought is always given apart from the answer")
