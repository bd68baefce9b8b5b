"""Turns a request into the engine's own cache keys, with a tokenizer that has been checked."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, cast

import aiohttp

from shunter.backends.step import BLOCK_SIZE
from shunter.chat import ChatInput, ChatSettings, Prompter
from shunter.chat.inputs import InfillInput
from shunter.checkpoints import Vocabulary, open_vocabulary
from shunter.engine.hashing import prompt_hashes
from shunter.errors import RequestError, ShunterError
from shunter.protocols import AGENT_REQUESTS
from shunter.protocols.server_info import Description, Rendering
from shunter.router.probe import Probe, UnhealthyError
from shunter.router.request import UpstreamRequest
from shunter.router.routing.prompts import MAX_PROMPT_BLOCKS, HashedPrompt, Keyspace, Source
from shunter.router.routing.token_cache import CachingTokenizer, current_scope
from shunter.tasks import TextGeneration
from shunter.validation import validate

CHAT, COMPLETION, INFILL = "/v1/chat/completions", "/v1/completions", "/infill"

_SAMPLE_TEXT = "Wagons  2,048–4096\n\tweren't SHUNTED: naïve x_y = f(1.5e-3); Привет 你好 🚂 "
_SAMPLE_TOKENS = 256
_SAMPLE_CHAT = {
    "messages": [
        {"role": "user", "content": "Which siding?"},
        {"role": "assistant", "content": "The second."},
        {"role": "user", "content": "And then?"},
    ]
}
_UNSHORTENED = Rendering(
    profile=TextGeneration(),
    window=2**31,
    slides=False,
    settings=ChatSettings(context_management=False),
)
"""How other servers make prompts."""

_T = TypeVar("_T")
TokenizerStatus = Literal["verified", "mismatch", "unchecked"]

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LocalHasher:
    prompter: Prompter
    keyspace: Keyspace
    adapter: bytes = b""
    """The digest of the one that is served, if the engine is ours."""

    def hash(self, request: UpstreamRequest) -> HashedPrompt | None:
        """None if it cannot tell the tokens. Judging a request is left to the engine."""
        try:
            current_scope.set(request.scope())
            if kind := AGENT_REQUESTS.get(request.path):
                prompts = [self.prompter.chat(validate(kind, request.body).typed, request.caller)]
            elif request.path == INFILL:
                prompts = [
                    self.prompter.infill(validate(InfillInput, request.body), request.caller)
                ]
            else:
                is_chat = request.path == CHAT
                prompts = self.prompter.read(request.body, request.caller, chat=is_chat)
        except RequestError:
            return None
        total = sum(len(prompt.tokens) for prompt in prompts)
        scope = prompts[0].scope if self.keyspace is Keyspace.SHUNTER else _salt(request)
        return _hash_tokens(prompts[0].tokens, total, scope, self, "tokenizer")


@dataclass(frozen=True, slots=True)
class RemoteHasher:
    """Costs a round trip, and does not see the rolling context shorten a chat."""

    probe: Probe
    keyspace: Keyspace
    adapter: bytes = b""

    async def hash(self, request: UpstreamRequest) -> HashedPrompt | None:
        # An engine's keys cover an image's bytes, of which its tokens say nothing.
        if request.path not in (CHAT, COMPLETION) or _has_images(request):
            return None
        if request.body.get("suffix"):  # `/tokenize` would read the prompt alone.
            return None
        try:
            scope = request.scope() if self.keyspace is Keyspace.SHUNTER else _salt(request)
            tokens = await self.probe.tokenize({**request.body, "model": None})
        except (RequestError, aiohttp.ClientError, TimeoutError, UnhealthyError):
            return None
        return _hash_tokens(tokens, len(tokens), scope, self, "engine") if tokens else None


PromptHasher = LocalHasher | RemoteHasher


class HasherFactory:
    """Loads each tokenizer at most once, whether or not that works."""

    def __init__(self, tokenizer: str | None) -> None:
        self._given = open_vocabulary(tokenizer) if tokenizer else None
        self._loaded: dict[Hashable, asyncio.Future[Any]] = {}

    async def create(
        self, probe: Probe, model: str, description: Description | None
    ) -> tuple[TokenizerStatus, PromptHasher | None]:
        """Compares our token ids with a joining engine's, and picks the best hasher for it."""
        url = probe.target.url
        keyspace = Keyspace.SHUNTER if description else Keyspace.TOKENS
        chat_tokens = await probe.tokenize(_SAMPLE_CHAT)
        adapter = bytes.fromhex(description.adapter_digest) if description else b""
        remote = RemoteHasher(probe, keyspace, adapter) if chat_tokens else None
        fallback = "its /tokenize, at a round trip a request" if remote else "their text"
        tokenizes = remote or await probe.tokenize(_text_request(_SAMPLE_TEXT))
        vocabulary = tokenizes and (self._given or await self._once(model, _try_name, model))
        if not vocabulary:
            log.warning("kvaware and loadaware will match prompts for %s by %s", url, fallback)
            return "unchecked", remote

        rendering = description.rendering if description else _UNSHORTENED
        key = model, rendering.model_dump_json()
        try:
            prompter = await self._once(key, _build_prompter, vocabulary, rendering)
            difference = await _compare(prompter, probe, chat_tokens)
        except ShunterError as error:
            difference = str(error)
        if difference:
            log.error("Tokenizer mismatch with %s: %s. Using %s", url, difference, fallback)
            return "mismatch", remote
        return "verified", LocalHasher(prompter, keyspace, adapter)

    async def _once(self, key: Hashable, load: Callable[..., _T], *arguments: object) -> _T:
        if key not in self._loaded:
            self._loaded[key] = asyncio.ensure_future(asyncio.to_thread(load, *arguments))
        return cast(_T, await asyncio.shield(self._loaded[key]))


def _try_name(model: str) -> Vocabulary | None:
    try:
        return open_vocabulary(model)
    except ShunterError as error:
        log.info("No --tokenizer was given, and the served name is not one: %s", error)
        return None


def _build_prompter(vocabulary: Vocabulary, rendering: Rendering) -> Prompter:
    if rendering.chat_start is not None:
        vocabulary = replace(vocabulary, chat_start=rendering.chat_start)
    return Prompter(
        vocabulary,
        rendering.profile,
        rendering.window,
        slides=rendering.slides,
        settings=rendering.settings,
        tokenizer=CachingTokenizer(vocabulary),
    )


async def _compare(prompter: Prompter, probe: Probe, chat_tokens: list[int]) -> str | None:
    """The text is drawn from all over the vocabulary, so that a near relative is caught too."""
    tokenizer = prompter.tokenizer
    text = _SAMPLE_TEXT + tokenizer.decode(
        range(0, tokenizer.size, max(1, tokenizer.size // _SAMPLE_TOKENS))
    )
    if await probe.tokenize(_text_request(text)) != tokenizer.encode(text):
        return "it gives a sample text other token ids"
    if chat_tokens and chat_tokens != prompter.tokenize_chat(validate(ChatInput, _SAMPLE_CHAT)):
        return "it renders a sample chat differently"
    return None


def _text_request(text: str) -> dict[str, Any]:
    """llama-server reads `content`, and the others `prompt`."""
    return {"prompt": text, "content": text, "add_special_tokens": False}


def _has_images(request: UpstreamRequest) -> bool:
    messages = request.body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(parts)}:
                if any(isinstance(part, dict) and "image_url" in part for part in parts):
                    return True
    return False


def _salt(request: UpstreamRequest) -> bytes:
    return str(request.body.get("cache_salt") or "").encode()


def _hash_tokens(
    tokens: Sequence[int], total: int, scope: bytes, hasher: PromptHasher, source: Source
) -> HashedPrompt:
    # An engine computes the last token whatever it has cached.
    reusable = tokens[: min(len(tokens) - 1, MAX_PROMPT_BLOCKS * BLOCK_SIZE)]
    return HashedPrompt(
        total, prompt_hashes(reusable, scope, hasher.adapter), hasher.keyspace, source
    )
