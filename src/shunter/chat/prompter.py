"""From a request to exactly the tokens, output limit and cache scope that the engine gets."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import orjson

from shunter.chat.branches import find_branches
from shunter.chat.content import UnreadPart
from shunter.chat.images import PlacedImage, PromptImages
from shunter.chat.infill import Infiller
from shunter.chat.inputs import UNLIMITED, ChatInput, InfillInput, PromptInput, RawInput, ScopeInput
from shunter.chat.markup import Conventions, ReplyForm
from shunter.chat.messages import Framing, Message, images_of
from shunter.chat.template import PLAIN_TEMPLATE, ChatTemplate
from shunter.chat.tokenizer import Tokenizer
from shunter.chat.window import ContextMetrics, Window
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import RequestError
from shunter.tasks import TextGeneration
from shunter.validation import validate
from shunter.vision import Image, ImageReader

NO_TEMPLATE = (
    "This model has no chat template. Give it one with --chat-template, or use /v1/completions"
)

_MESSAGE_LOSSES = ("summarized_messages", "dropped_messages", "cut_messages")
_TEXT_LOSSES = ("dropped_characters", "dropped_tokens", "omitted_attachments")
LOSSES = (*_MESSAGE_LOSSES, *_TEXT_LOSSES)

OpenedImages = Sequence[Image | None]
"""One for each image part of a request: None if it is left out."""


@dataclass(frozen=True, slots=True)
class ChatSettings:
    template: str | None = field(default=None, metadata={"flag": "--chat-template"})
    """Jinja source that replaces the checkpoint's."""
    context_management: bool = field(default=True, metadata={"flag": "--no-context-management"})
    variables: Mapping[str, Any] = field(
        default_factory=dict, metadata={"flag": "A template's variable"}
    )
    """Defaults for the template's variables."""


@dataclass(frozen=True, slots=True)
class Caller:
    """What is known of a request apart from its body."""

    api_key: str = ""
    conversation: str = ""
    user: str = ""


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
    dropped_tokens: int = 0
    """Of code that did not fit the window."""
    omitted_attachments: int = 0
    """Images and files of which the model sees only a note."""
    images: Sequence[PlacedImage] = ()
    form: ReplyForm | None = None
    """How the answer marks its reasoning and tool calls. None if it is plain text."""
    branches: Sequence[int] = ()
    """After how many tokens later prompts are expected to differ, if that was asked for."""
    stop_tokens: frozenset[int] = frozenset()
    """They end the answer, beside the model's own."""

    def losses(self) -> dict[str, int]:
        """What was sent and does not reach the model. Empty if all of it does."""
        counts = {name: n for name in _TEXT_LOSSES if (n := getattr(self, name))}
        if self.context and self.context.compressed:
            return {name: getattr(self.context, name) for name in _MESSAGE_LOSSES} | counts
        return counts


class Prompter:
    """Safe to share between threads. Every fault in a request is a `RequestError`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        task: TextGeneration,
        window: int,
        *,
        slides: bool = False,
        finds_branches: bool = False,
        settings: ChatSettings | None = None,
        tokenizer: Tokenizer | None = None,
        image_reader: ImageReader | None = None,
    ) -> None:
        """A window that `slides` cannot overflow. Prompters can share a vocabulary's tokenizer."""
        self.tokenizer = tokenizer or Tokenizer(vocabulary)
        self.settings = settings or ChatSettings()
        self.vocabulary = vocabulary
        self.window = window
        source = self.settings.template or vocabulary.chat_template
        self.can_chat = bool(source) or task.template_is_optional or task.last_message_only
        self._images = PromptImages(image_reader, self.tokenizer)
        self.template = ChatTemplate(
            source or PLAIN_TEMPLATE,
            vocabulary.special_tokens,
            self.tokenizer.escape,
            self._images.marker,
        )
        self.conventions = Conventions(
            self.template, self.tokenizer.token_pieces.added, self.tokenizer.escape
        )
        self.task = task
        self.slides = slides
        self._finds_branches = finds_branches
        self._window = Window(
            window, self.tokenizer, self.settings.context_management, task.i64_context
        )
        self._counted = None if slides else self._window.counted
        limit = int(task.sampling.get("max_tokens", 0))
        self._default_limit = window if limit == UNLIMITED else limit

    def read(self, body: Mapping[str, Any], caller: Caller, *, chat: bool) -> list[Prompt]:
        """The prompts of an unvalidated request body. A router predicts cache hits from them."""
        if chat:
            return [self.chat(validate(ChatInput, body), caller)]
        return self.raw(validate(RawInput, body), caller)

    def raw(self, request: RawInput, caller: Caller) -> list[Prompt]:
        scope = cache_scope(request, caller)
        return [self._raw_prompt(prompt, request, scope) for prompt in request.prompts]

    def infill(self, request: InfillInput, caller: Caller) -> Prompt:
        """An editor cannot act on a refusal, so what does not fit is left out."""
        limit = self._most_tokens(request)
        start, prefix = self._start_tokens(), request.input_prefix + request.prompt
        room = self.window - len(start) - min(limit, max(1, self.window // 4))
        fitted = self._infiller.among(request.input_extra, prefix, request.input_suffix, room)
        tokens = start + fitted.tokens
        if len(tokens) + min(limit, 1) > self.window:
            raise self._window.overflow(len(tokens), 1, "input_prefix")
        return Prompt(
            tokens,
            min(limit, self.window - len(tokens)),
            cache_scope(request, caller),
            dropped_tokens=fitted.dropped,
            stop_tokens=self._infiller.stop_tokens,
        )

    def open_images(self, request: ChatInput, caller: Caller) -> OpenedImages:
        """The one step that can wait: for a slow host, or for a turn to decode."""
        return self._images.open(request, cache_scope(request, caller))

    def chat(
        self, request: ChatInput, caller: Caller, opened: OpenedImages | None = None
    ) -> Prompt:
        """It opens the request's images, unless they are given."""
        limit = self._most_tokens(request)
        if limit == 0 and not request.limit_is_ceiling:
            raise RequestError("max_tokens must be at least 1", param="max_tokens")
        use = request.tool_use()
        messages, omitted = self._messages(request, caller, opened)
        framing = request.framing(self.settings.variables)
        text = self._render(messages, framing)
        tokens, context, shown = self._encode(text, request, self._counted), None, messages
        if not self.slides:

            def encode(messages: Sequence[Message], limit: int | None) -> list[int]:
                return self._encode(self._render(messages, framing), request, limit)

            fitted, context = self._window.fit(request, messages, tokens, limit, encode)
            tokens, shown = fitted.tokens, fitted.shown
            limit = min(limit, self.window - len(tokens))
        if not tokens and not self.task.allows_empty_prompt:
            raise RequestError("The messages hold no text", param="messages")
        distances = []
        if self._finds_branches:
            distances = find_branches(messages, shown, framing, self._render, self.tokenizer)
        return Prompt(
            tokens,
            limit,
            cache_scope(request, caller),
            opens_reply=not (request.continue_final_message or self.task.last_message_only),
            context=context,
            dropped_characters=self.tokenizer.count_dropped(text),
            omitted_attachments=omitted,
            images=self._images.locate(tokens, images_of(shown)),
            form=self.conventions.reply_form(text, request.continue_final_message, use),
            branches=[max(0, len(tokens) - distance) for distance in distances],
        )

    def tokenize_text(
        self, text: str, add_special_tokens: bool | None = None, limit: int | None = None
    ) -> list[int]:
        """A family that wants no start token never gets one, whatever its tokenizer says."""
        tokens = self.tokenizer.encode(text, limit=limit)
        if self.task.add_special_tokens and add_special_tokens is not False:
            return self.tokenizer.add_special_tokens(tokens)
        return tokens

    def tokenize_chat(self, request: ChatInput, opened: OpenedImages | None = None) -> list[int]:
        """The whole conversation, however long."""
        return self._encode(self._render_whole(request, opened), request, None)

    def chat_text(self, request: ChatInput, opened: OpenedImages | None = None) -> str:
        """The whole conversation as a raw prompt, so without a start token that one would get."""
        text = self.tokenizer.unescape(self._render_whole(request, opened))
        return text.removeprefix(
            self.tokenizer.decode(self._start_tokens(), skip_special_tokens=False)
        )

    def _render_whole(self, request: ChatInput, opened: OpenedImages | None) -> str:
        messages, _ = self._messages(request, Caller(), opened)
        return self._render(messages, request.framing(self.settings.variables))

    @cached_property
    def _infiller(self) -> Infiller:
        return Infiller(self.vocabulary, self.tokenizer)

    def _most_tokens(self, request: PromptInput) -> int:
        """The output limit, before it gives way to the prompt."""
        if (limit := request.output_limit) is None:
            return self._default_limit or self.window
        return self.window if limit == UNLIMITED else limit

    def _start_tokens(self, wanted: bool | None = None) -> list[int]:
        adds = self.task.add_special_tokens and wanted is not False
        return self.tokenizer.start_tokens if adds else []

    def _raw_prompt(self, prompt: str | list[int], request: RawInput, scope: bytes) -> Prompt:
        stop_tokens: frozenset[int] = frozenset()
        if request.suffix:
            text, stop_tokens = None, self._infiller.stop_tokens
            tokens = self._infiller.alone(prompt, request.suffix, self._counted)
            tokens[:0] = self._start_tokens(request.add_special_tokens)
        elif isinstance(prompt, str):
            text = prompt
            tokens = self.tokenize_text(text, request.add_special_tokens, self._counted)
        else:
            text, tokens = None, prompt
        blank = not tokens or (text is not None and not text.strip())
        if blank and not self.task.allows_empty_prompt:
            raise RequestError("prompt must not be blank", param="prompt")
        limit = request.output_limit
        room = self.window if self.slides else self.window - len(tokens)
        if limit is None:
            usual = room if request.usual_limit == UNLIMITED else request.usual_limit
            limit = max(1, min(self._default_limit or usual, room))
        elif limit == UNLIMITED:
            limit = max(1, room)
        if limit > room and not self.slides:
            raise self._window.overflow(len(tokens), limit, "prompt")
        dropped = None if text is None else self.tokenizer.count_dropped(text)
        return Prompt(
            tokens, limit, scope, text, dropped_characters=dropped, stop_tokens=stop_tokens
        )

    def _messages(
        self, request: ChatInput, caller: Caller, opened: OpenedImages | None
    ) -> tuple[Sequence[Message], int]:
        """Also how many attachments have been replaced by a note."""
        if not self.can_chat:
            raise RequestError(NO_TEMPLATE, param="messages", code="no_chat_template")
        if not request.messages and not self.task.allows_empty_prompt:
            raise RequestError("messages must hold at least one message", param="messages")
        unread = [(i, j, part) for i, j, part in request.parts() if isinstance(part, UnreadPart)]
        for i, j, part in unread:
            if request.must_be_read(i):
                param = f"messages.{i}.content.{j}"
                raise RequestError(f"This model cannot read {part.type} content", param=param)
        if opened is None:
            opened = self.open_images(request, caller)
        images = iter(opened)
        messages = [message.to_message(images) for message in request.messages]
        return messages, len(unread) + opened.count(None)

    def _render(self, messages: Sequence[Message], framing: Framing) -> str:
        if not messages:
            return ""
        if self.task.last_message_only:
            last = next((m for m in reversed(messages) if m.role == "user"), messages[-1])
            return self.tokenizer.escape(last.content)
        text = self.conventions.render(messages, framing)
        return self._images.spell_out(text, images_of(messages))

    def _encode(self, text: str, request: ChatInput, limit: int | None) -> list[int]:
        tokens, start = self.tokenizer.encode(text, limit=limit), self.vocabulary.chat_start
        if start is not None and tokens[:1] == [start]:
            del tokens[0]
        if request.add_special_tokens:
            tokens = self.tokenizer.add_special_tokens(tokens)
        if start is not None and tokens[:1] != [start]:
            tokens.insert(0, start)
        return tokens


def cache_scope(request: ScopeInput, caller: Caller) -> bytes:
    """Every name counts. A user or a conversation is the same in whichever field it is named."""
    users = (request.user, request.safety_identifier, request.metadata.get("user_id"), caller.user)
    conversations = (
        request.conversation_id,
        request.session_id,
        request.prompt_cache_key,
        caller.conversation,
    )
    names = [
        sorted({str(name) for name in names if name not in (None, "")})
        for names in ([request.cache_salt], users, conversations)
    ]
    return hashlib.sha256(orjson.dumps([caller.api_key, names])).digest()
