"""Turns a request into the engine's own cache keys, with a tokenizer that has been checked."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import aiohttp

from shunter.backends.step import BLOCK_SIZE
from shunter.chat import ChatInput, ChatSettings, Prompter, validate
from shunter.chat.dialects import DIALECTS, RestatedChat
from shunter.chat.inputs import PromptInput
from shunter.chat.prompter import cache_scope
from shunter.checkpoints import Vocabulary, open_vocabulary
from shunter.engine.hashing import prompt_hashes
from shunter.errors import RequestError, ShunterError
from shunter.router.memo import RememberingCodec, owner
from shunter.router.parcel import Parcel
from shunter.router.probe import Probe, UnhealthyError
from shunter.router.reading import MAX_PROMPT_BLOCKS, Keyspace, Reading, Source
from shunter.server.description import Description, Rendering
from shunter.serving import ServingProfile

CHAT, COMPLETION = "/v1/chat/completions", "/v1/completions"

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
    profile=ServingProfile(),
    window=2**31,
    slides=False,
    settings=ChatSettings(context_management=False),
)
"""How other servers make prompts."""

Verdict = Literal["verified", "mismatch", "unchecked"]

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class LocalReader:
    prompter: Prompter
    keyspace: Keyspace

    def read(self, parcel: Parcel) -> Reading | None:
        """None if it cannot tell the tokens. Judging a request is left to the engine."""
        try:
            owner.set(cache_scope(validate(PromptInput, parcel.body), parcel.caller))
            if dialect := DIALECTS.get(parcel.path):
                restated = validate(RestatedChat, validate(dialect, parcel.body).as_chat())
                prompts = [self.prompter.chat(restated, parcel.caller)]
            else:
                prompts = self.prompter.read(parcel.body, parcel.caller, chat=parcel.path == CHAT)
        except RequestError:
            return None
        total = sum(len(prompt.tokens) for prompt in prompts)
        scope = prompts[0].scope if self.keyspace is Keyspace.SHUNTER else _salt(parcel)
        return _reading(prompts[0].tokens, total, scope, self.keyspace, "tokenizer")


@dataclass(frozen=True, slots=True)
class RemoteReader:
    """Costs a round trip, and does not see the rolling context shorten a chat."""

    probe: Probe
    keyspace: Keyspace

    async def ask(self, parcel: Parcel) -> Reading | None:
        # An engine's keys cover an image's bytes, of which its tokens say nothing.
        if parcel.path not in (CHAT, COMPLETION) or _has_images(parcel):
            return None
        try:
            scope = _salt(parcel)
            if self.keyspace is Keyspace.SHUNTER:
                scope = cache_scope(validate(PromptInput, parcel.body), parcel.caller)
            tokens = await self.probe.tokenize({**parcel.body, "model": None})
        except (RequestError, aiohttp.ClientError, TimeoutError, UnhealthyError):
            return None
        return _reading(tokens, len(tokens), scope, self.keyspace, "engine") if tokens else None


Reader = LocalReader | RemoteReader


class Readers:
    """Loads each tokenizer at most once, whether or not that works."""

    def __init__(self, tokenizer: str | None) -> None:
        self._given = open_vocabulary(tokenizer) if tokenizer else None
        self._by_name: dict[str, asyncio.Future[Vocabulary | None]] = {}
        self._prompters: dict[tuple[str, str], asyncio.Future[Prompter]] = {}

    async def admit(
        self, probe: Probe, model: str, description: Description | None
    ) -> tuple[Verdict, Reader | None]:
        """Compares our token ids with a joining engine's, and picks the best way to read for it."""
        url = probe.target.url
        keyspace = Keyspace.SHUNTER if description else Keyspace.TOKENS
        chat_tokens = await probe.tokenize(_SAMPLE_CHAT)
        remote = RemoteReader(probe, keyspace) if chat_tokens else None
        fallback = "its /tokenize, at a round trip a request" if remote else "their text"
        tokenizes = remote or await probe.tokenize(_text_request(_SAMPLE_TEXT))
        vocabulary = tokenizes and (self._given or await self._load(model))
        if not vocabulary:
            log.warning("kvaware and loadaware will match prompts for %s by %s", url, fallback)
            return "unchecked", remote

        try:
            rendering = description.rendering if description else _UNSHORTENED
            prompter = await self._prompter(model, vocabulary, rendering)
            difference = await _compare(prompter, probe, chat_tokens)
        except ShunterError as error:
            difference = str(error)
        if difference:
            log.error("Tokenizer mismatch with %s: %s. Using %s", url, difference, fallback)
            return "mismatch", remote
        return "verified", LocalReader(prompter, keyspace)

    async def _load(self, model: str) -> Vocabulary | None:
        if model not in self._by_name:
            self._by_name[model] = asyncio.ensure_future(asyncio.to_thread(_try_name, model))
        return await asyncio.shield(self._by_name[model])

    async def _prompter(self, model: str, vocabulary: Vocabulary, rendering: Rendering) -> Prompter:
        key = model, rendering.model_dump_json()
        if key not in self._prompters:
            building = asyncio.to_thread(_build_prompter, vocabulary, rendering)
            self._prompters[key] = asyncio.ensure_future(building)
        return await asyncio.shield(self._prompters[key])


def _try_name(model: str) -> Vocabulary | None:
    try:
        return open_vocabulary(model)
    except ShunterError as error:
        log.info("No --tokenizer was given, and the served name is not one: %s", error)
        return None


def _build_prompter(vocabulary: Vocabulary, rendering: Rendering) -> Prompter:
    arguments = dict(rendering)
    if (start := arguments.pop("chat_start")) is not None:
        vocabulary = replace(vocabulary, chat_start=start)
    return Prompter(vocabulary, codec=RememberingCodec(vocabulary), **arguments)


async def _compare(prompter: Prompter, probe: Probe, chat_tokens: list[int] | None) -> str | None:
    """The text is drawn from all over the vocabulary, so that a near relative is caught too."""
    codec = prompter.codec
    text = _SAMPLE_TEXT + codec.decode(range(0, codec.size, max(1, codec.size // _SAMPLE_TOKENS)))
    if await probe.tokenize(_text_request(text)) != codec.encode(text):
        return "it gives a sample text other token ids"
    if chat_tokens and chat_tokens != prompter.tokenize_chat(validate(ChatInput, _SAMPLE_CHAT)):
        return "it renders a sample chat differently"
    return None


def _text_request(text: str) -> dict[str, Any]:
    """llama-server reads `content`, and the others `prompt`."""
    return {"prompt": text, "content": text, "add_special_tokens": False}


def _has_images(parcel: Parcel) -> bool:
    messages = parcel.body.get("messages")
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(parts)}:
                if any(isinstance(part, dict) and "image_url" in part for part in parts):
                    return True
    return False


def _salt(parcel: Parcel) -> bytes:
    return str(parcel.body.get("cache_salt") or "").encode()


def _reading(
    tokens: Sequence[int], total: int, scope: bytes, keyspace: Keyspace, source: Source
) -> Reading:
    # An engine computes the last token whatever it has cached.
    reusable = tokens[: min(len(tokens) - 1, MAX_PROMPT_BLOCKS * BLOCK_SIZE)]
    return Reading(total, prompt_hashes(reusable, scope), keyspace, source)
