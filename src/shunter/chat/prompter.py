"""From a request to exactly the tokens, output limit and cache scope that the engine gets."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from shunter.chat.codec import Codec
from shunter.chat.images import PlacedImage, PromptImages
from shunter.chat.inputs import ChatInput, PromptInput, RawInput
from shunter.chat.markup import Conventions, ReplyForm
from shunter.chat.messages import Message, images_of
from shunter.chat.rolling import ContextMetrics, Fitted, RollingContext
from shunter.chat.template import PLAIN_TEMPLATE, ChatTemplate
from shunter.chat.validation import validate
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import RequestError
from shunter.serving import ServingProfile
from shunter.vision import Image, ImageReader

_RAW_MAX_TOKENS = 16
"""OpenAI's default, for a family that has none."""
_LARGEST_OPEN_RESERVE = 1024
"""The room kept for an answer that may take as much as fits."""


@dataclass(frozen=True, slots=True)
class ChatSettings:
    template: str | None = None
    """Jinja source that replaces the checkpoint's."""
    context_management: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    """Defaults for the template's variables."""


@dataclass(frozen=True, slots=True)
class Caller:
    """What is known of a request apart from its body."""

    api_key: str = ""
    conversation: str = ""


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    max_tokens: int
    scope: bytes
    """Only prompts of one scope share cached prefixes."""
    text: str | None = None
    """What the answer continues, if that was given as text."""
    opens_reply: bool = False
    """Whether the answer is a new message rather than a continuation."""
    context: ContextMetrics | None = None
    dropped_characters: int | None = None
    """How many the vocabulary could not spell. None if it can spell anything."""
    images: Sequence[PlacedImage] = ()
    form: ReplyForm | None = None
    """How the answer marks its reasoning and tool calls. None if it is plain text."""


class Prompter:
    """Safe to share between threads. Every fault in a request is a `RequestError`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        profile: ServingProfile,
        window: int,
        *,
        slides: bool = False,
        settings: ChatSettings | None = None,
        codec: Codec | None = None,
        image_reader: ImageReader | None = None,
    ) -> None:
        """A window that `slides` cannot overflow. Prompters of one vocabulary can share a codec."""
        self.codec = codec or Codec(vocabulary)
        self.settings = settings or ChatSettings()
        self.window = window
        source = self.settings.template or vocabulary.chat_template or PLAIN_TEMPLATE
        self._images = PromptImages(image_reader, self.codec)
        self.template = ChatTemplate(
            source, vocabulary.special_tokens, self.codec.escape, self._images.placeholder
        )
        self.conventions = Conventions(self.template, self.codec.spellings.added, self.codec.escape)
        self._profile = profile
        self._slides = slides
        self._default_limit = int(profile.sampling.get("max_tokens", 0))

    def read(self, body: Mapping[str, Any], caller: Caller, *, chat: bool) -> list[Prompt]:
        """The prompts of an unvalidated request body. A router predicts cache hits from them."""
        body = self._profile.clamp(body)
        if chat:
            return [self.chat(validate(ChatInput, body), caller)]
        return self.raw(validate(RawInput, body), caller)

    def raw(self, request: RawInput, caller: Caller) -> list[Prompt]:
        scope = cache_scope(request, caller)
        return [self._raw_prompt(prompt, request, scope) for prompt in request.prompts]

    def open_images(self, request: ChatInput, caller: Caller) -> list[Image]:
        """The one step that can wait: for a slow host, or for a turn to decode."""
        return self._images.open(request, cache_scope(request, caller))

    def chat(
        self, request: ChatInput, caller: Caller, opened: Sequence[Image] | None = None
    ) -> Prompt:
        """It opens the request's images, unless they are given."""
        if request.output_limit == 0:
            raise RequestError("max_tokens must be at least 1", param="max_tokens")
        use = request.tool_use()
        messages = self._messages(request, caller, opened)
        text = self._render(messages, request)
        tokens, images, context = self.codec.encode(text), images_of(messages), None
        limit = request.output_limit or self._default_limit or self.window
        if self._slides:
            tokens = self._framed(tokens, request)
        else:
            tokens, images, context = self._fit(messages, tokens, request, limit)
            limit = min(limit, self.window - len(tokens))
        if not tokens and not self._profile.allows_empty_prompt:
            raise RequestError("The messages hold no text", param="messages")
        return Prompt(
            tokens,
            limit,
            cache_scope(request, caller),
            opens_reply=not (request.continue_final_message or self._profile.last_message_only),
            context=context,
            dropped_characters=self.codec.count_dropped(text),
            images=self._images.locate(tokens, images),
            form=self.conventions.reply_form(text, request.continue_final_message, use),
        )

    def tokenize_text(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """A family that wants no start token never gets one, whatever its tokenizer says."""
        tokens = self.codec.encode(text)
        if self._profile.add_special_tokens and add_special_tokens is not False:
            return self.codec.add_special_tokens(tokens)
        return tokens

    def tokenize_chat(self, request: ChatInput, opened: Sequence[Image] | None = None) -> list[int]:
        """The whole conversation, however long."""
        text = self._render(self._messages(request, Caller(), opened), request)
        return self._framed(self.codec.encode(text), request)

    def _raw_prompt(self, prompt: str | list[int], request: RawInput, scope: bytes) -> Prompt:
        if isinstance(prompt, str):
            text, tokens = prompt, self.tokenize_text(prompt, request.add_special_tokens)
        else:
            text, tokens = None, prompt
        blank = not tokens or (text is not None and not text.strip())
        if blank and not self._profile.allows_empty_prompt:
            raise RequestError("prompt must not be blank", param="prompt")
        limit = request.output_limit
        if not self._slides and len(tokens) + (1 if limit is None else limit) > self.window:
            raise self._overflow(len(tokens), 1 if limit is None else limit, "prompt")
        if limit is None:
            room = self.window if self._slides else self.window - len(tokens)
            limit = min(self._default_limit or _RAW_MAX_TOKENS, room)
        dropped = None if text is None else self.codec.count_dropped(text)
        return Prompt(tokens, limit, scope, text, dropped_characters=dropped)

    def _messages(
        self, request: ChatInput, caller: Caller, opened: Sequence[Image] | None
    ) -> list[Message]:
        if not request.messages and not self._profile.allows_empty_prompt:
            raise RequestError("messages must hold at least one message", param="messages")
        images = iter(self.open_images(request, caller) if opened is None else opened)
        return [message.to_message(images) for message in request.messages]

    def _render(self, messages: Sequence[Message], request: ChatInput) -> str:
        if not messages:
            return ""
        if self._profile.last_message_only:
            last = next((m for m in reversed(messages) if m.role == "user"), messages[-1])
            return self.codec.escape(last.content)
        text = self.conventions.render(messages, request.framing(self.settings.variables))
        return self._images.spell_out(text, images_of(messages))

    def _framed(self, tokens: list[int], request: ChatInput) -> list[int]:
        return self.codec.add_special_tokens(tokens) if request.add_special_tokens else tokens

    def _fit(
        self, messages: list[Message], tokens: list[int], request: ChatInput, limit: int
    ) -> tuple[list[int], list[Image], ContextMetrics]:
        managed = self.settings.context_management and request.context_management
        frame = len(self._framed([], request))
        original = len(tokens) + frame
        reserve = limit
        if limit >= self.window:
            reserve = max(1, min(_LARGEST_OPEN_RESERVE, self.window // 4))
        if not managed and (request.limit_is_ceiling or request.output_limit != reserve):
            # The reserve was our choice, so it is no reason to refuse a prompt.
            reserve = max(1, min(reserve, self.window - original))
        budget = self.window - reserve

        fitted = Fitted(tokens, messages) if original <= budget else None
        if managed and not fitted:
            rolling = RollingContext(self.codec, lambda m: self._render(m, request), budget - frame)
            fitted = rolling.shorten(messages)
        if not fitted:
            raise self._overflow(original, reserve, "messages")

        tokens = self._framed(fitted.tokens, request)
        summarized = fitted.summary.messages if fitted.summary else 0
        dropped = len(messages) - len(fitted.retained) - summarized
        return (
            tokens,
            images_of(fitted.retained),
            ContextMetrics(
                policy="rolling_summary" if managed else "disabled",
                compressed=len(tokens) != original or dropped > 0,
                max_seq_len=self.window,
                reserved_output_tokens=reserve,
                available_prompt_tokens=budget,
                original_messages=len(messages),
                original_tokens=original,
                prompt_tokens=len(tokens),
                retained_messages=len(fitted.retained),
                summarized_messages=summarized,
                dropped_messages=dropped,
                summary_tokens=fitted.summary.tokens if fitted.summary else 0,
                tokens_saved=max(0, original - len(tokens)),
            ),
        )

    def _overflow(self, prompt: int, output: int, param: str) -> RequestError:
        # Clients recognise this opening, and shorten their history when they see it.
        return RequestError(
            f"This model's maximum context length is {self.window} tokens. The request needs "
            f"{prompt + output}: {prompt} for the {param} and {output} for the answer.",
            param=param,
            code="context_length_exceeded",
        )


def cache_scope(request: PromptInput, caller: Caller) -> bytes:
    """Requests that name no conversation share their key's scope."""
    name = request.cache_salt or request.conversation_id or request.user or caller.conversation
    return hashlib.sha256(orjson.dumps([caller.api_key, name])).digest()
