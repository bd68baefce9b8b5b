"""A model in this process, without HTTP."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, Literal, Self

from pydantic import ConfigDict, TypeAdapter

from shunter import runtime
from shunter.chat import Caller, ChatSettings, ContextMetrics, Prompt
from shunter.chat.inputs import ChatInput, RawInput
from shunter.chat.markup import Kind
from shunter.generation import Choice, GenerationOptions, Generator, Score
from shunter.protocols import dialect_of
from shunter.settings import Settings
from shunter.validation import validate

_GROUP_SEQUENCES = 256


class SamplingParams(GenerationOptions):
    """The HTTP API's fields, with the same defaults. A misspelt one is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: str
    logprobs: list[Score]
    """Empty unless asked for. With `echo`, those of the prompt come first."""
    reasoning: str = ""
    """What the model thought before a chat's answer. It is not part of `text`."""


@dataclass(frozen=True, slots=True)
class Result:
    prompt_token_ids: list[int]
    outputs: list[Completion]
    """One for each of the `n` choices."""
    context: ContextMetrics | None
    """How a conversation was fitted into the window."""
    dropped_characters: int | None = None
    """How many of the prompt's the vocabulary could not spell. None if it can spell anything."""
    omitted_attachments: int = 0
    """Images and files of earlier messages that the model could not read."""

    @property
    def text(self) -> str:
        return self.outputs[0].text


class LLM:
    """Gives the same answers as `shunter serve`. Calls from several threads share batches.

    with LLM("smollm2-135m", quantization="int8") as llm:
        print(llm.chat([{"role": "user", "content": "Hello"}]).text)
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | None = None, **settings: Any
    ) -> None:
        """`settings` are the fields of `Settings`, such as `quantization` and `max_model_len`."""
        if not isinstance(chat_template, str | None):
            raise _wrong_type("chat_template", "a template's source", chat_template)
        for name in "draft_model", "cache_dir":
            if isinstance(settings.get(name), os.PathLike):
                settings[name] = os.fspath(settings[name])
        # `Settings` refuses unknown names, and pydantic turns strings into its enumerations.
        fields = asdict(Settings(os.fspath(model), **settings))
        self._runtime = runtime.start(TypeAdapter(Settings).validate_python(fields))
        self._dialect = dialect_of(self._runtime.model.card)
        try:
            self._generator = Generator(self._runtime, ChatSettings(chat_template))
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: str | Sequence[str | Sequence[int]],
        params: SamplingParams | None = None,
    ) -> list[Result]:
        """Continues each prompt, which is text or token ids. They run as one batch."""
        if isinstance(prompts, bytes) or not isinstance(prompts, Sequence):
            raise _wrong_type("prompts", "a text, or a list of texts or of lists of ids", prompts)
        params, each = _checked(params), [prompts] if isinstance(prompts, str) else prompts
        bodies = ({"prompt": prompt, "max_tokens": params.max_tokens} for prompt in each)
        requests = [self._dialect.validate(RawInput, body) for body in bodies]
        raw = self._generator.prompter.raw
        return self._run([p for request in requests for p in raw(request, Caller())], params)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        context_management: bool | Literal["auto"] = "auto",
    ) -> Result:
        """Answers a conversation. If it does not fit, its old turns are summarised.

        With `context_management=True` any message can be cut too, and with False nothing goes.
        """
        params = _checked(params)
        body = {
            "messages": messages,
            "max_tokens": params.max_tokens,
            "chat_template_kwargs": chat_template_kwargs,
            "context_management": context_management,
        }
        prompt = self._generator.prompter.chat(self._dialect.validate(ChatInput, body), Caller())
        return self._run([prompt], params)[0]

    def close(self) -> None:
        self._runtime.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, prompts: Sequence[Prompt], params: SamplingParams) -> list[Result]:
        # The engine's queue is bounded, so a long list goes in groups.
        size = max(1, _GROUP_SEQUENCES // params.n)
        groups = (prompts[start : start + size] for start in range(0, len(prompts), size))
        outputs = (_completion(choice) for g in groups for choice in self._complete(g, params))
        return [_result(prompt, list(islice(outputs, params.n))) for prompt in prompts]

    def _complete(self, prompts: Sequence[Prompt], params: SamplingParams) -> Sequence[Choice]:
        generation = self._generator.continuing(prompts, params)
        for _ in generation.run():
            pass
        return generation.choices


def _checked(params: SamplingParams | None) -> SamplingParams:
    if params is None:
        return SamplingParams()
    if not isinstance(params, SamplingParams):
        raise _wrong_type("params", "a SamplingParams", params)
    # `model_copy` checks nothing, and a list or a dict can have been changed since.
    return validate(type(params), {name: getattr(params, name) for name in params.model_fields_set})


def _wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def _result(prompt: Prompt, outputs: list[Completion]) -> Result:
    return Result(
        prompt.tokens,
        outputs,
        prompt.context,
        prompt.dropped_characters,
        prompt.omitted_attachments,
    )


def _completion(choice: Choice) -> Completion:
    reasoning = "".join(text for kind, text in choice.fragments if kind is Kind.REASONING)
    return Completion(choice.text, choice.tokens, str(choice.finish), choice.scores, reasoning)
