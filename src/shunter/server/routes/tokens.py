"""The tokenizer, for clients and routers that have none of their own."""

from collections.abc import Iterable
from functools import partial

from typing_extensions import TypedDict

from shunter.chat import ChatInput, RawInput, validate
from shunter.chat.inputs import TokenIds
from shunter.chat.prompter import OpenedImages
from shunter.chat.validation import Input
from shunter.errors import RequestError
from shunter.server.bodies import Json, check_size_without_images, digest, parse_json, work_on
from shunter.server.conversations import work_on_chat
from shunter.server.intake import MAX_CHAT_BYTES
from shunter.server.replies import LongReply
from shunter.server.routes.models import check_model
from shunter.server.routing import Call, Reply, Router
from shunter.server.service import Service

router = Router[Service]()


class TokenizeOptions(Input):
    model: str | None = None
    return_token_strs: bool = False


class TokenizePrompt(TokenizeOptions):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(ChatInput, TokenizeOptions):
    pass


class TokenizeText(Input):
    text: str


class DetokenizeRequest(Input):
    model: str | None = None
    tokens: TokenIds


class Tokens(TypedDict):
    tokens: Iterable[int]
    count: int


class DetailedTokens(Tokens):
    max_model_len: int
    token_strs: Iterable[str] | None


class Detokenized(TypedDict):
    prompt: str


class Rendered(TypedDict):
    token_ids: list[int]


@router.post(
    "/tokenize", body=TokenizePrompt | TokenizeChat, reply=DetailedTokens, body_limit=MAX_CHAT_BYTES
)
async def tokenize(service: Service, call: Call) -> Reply:
    """The tokens of a prompt or a whole conversation, in vLLM's shape."""

    def read(body: Json) -> TokenizePrompt | TokenizeChat:
        check_model(service, validate(TokenizeOptions, body).model)
        if body.get("messages") is not None:
            return validate(TokenizeChat, body)
        return validate(TokenizePrompt, body)

    request = await digest(call.body, read)
    tokens = await _tokens(service, call, request)
    entries = map(service.generator.spellings.entry, tokens)
    reply = DetailedTokens(
        tokens=iter(tokens),
        count=len(tokens),
        max_model_len=service.engine.context,
        token_strs=entries if request.return_token_strs else None,
    )
    return LongReply(reply)


@router.post("/v1/tokenize", body=TokenizeText | ChatInput, reply=Tokens, body_limit=MAX_CHAT_BYTES)
async def count_tokens(service: Service, call: Call) -> Reply:
    """The tokens of a text or a whole conversation, in vllm-i64's shape."""

    def read(body: Json) -> TokenizePrompt | ChatInput:
        if body.get("messages"):
            return validate(ChatInput, body)
        if body.get("text") is None:
            raise RequestError("Either text or messages is required", param="text")
        return TokenizePrompt(prompt=validate(TokenizeText, body).text)

    tokens = await _tokens(service, call, await digest(call.body, read))
    return LongReply(Tokens(tokens=iter(tokens), count=len(tokens)))


@router.post("/detokenize", body=DetokenizeRequest, reply=Detokenized)
async def detokenize(service: Service, call: Call) -> Reply:
    """The text of some tokens, special ones included."""

    def work(body: Json) -> Detokenized:
        request, size = validate(DetokenizeRequest, body), service.engine.vocab_size
        check_model(service, request.model)
        if max(request.tokens, default=0) >= size:
            raise RequestError(f"Token ids must be below {size}", param="tokens")
        text = service.prompter.codec.decode(request.tokens, skip_special_tokens=False)
        return Detokenized(prompt=text)

    return await digest(call.body, work)


@router.get("/tokenizer_info", reply=dict[str, str | int | None])
async def tokenizer_info(service: Service, call: Call) -> Reply:
    """The special tokens' spellings and the chat template."""
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **service.generator.vocabulary.special_tokens,
        "chat_template": service.prompter.template.source if service.prompter.can_chat else None,
        "model_max_length": service.engine.context,
    }


@router.post(
    "/v1/chat/completions/render", body=ChatInput, reply=Rendered, body_limit=MAX_CHAT_BYTES
)
async def render_chat(service: Service, call: Call) -> Reply:
    """The tokens that a chat request would give the model, after any shortening."""

    def read() -> ChatInput:
        return service.validate(ChatInput, parse_json(call.body))

    def render(request: ChatInput, images: OpenedImages) -> Rendered:
        prompt = service.prompter.chat(request, call.caller, images)
        call.report_losses([prompt])
        return Rendered(token_ids=prompt.tokens)

    return await work_on_chat(service.prompter, call, read, render)


@router.post("/v1/completions/render", body=RawInput, reply=list[Rendered])
async def render_prompts(service: Service, call: Call) -> Reply:
    """The tokens that each prompt of a completion request would give the model."""
    read = partial(service.prompter.read, caller=call.caller, chat=False)
    prompts = await digest(call.body, read)
    call.report_losses(prompts)
    return [Rendered(token_ids=prompt.tokens) for prompt in prompts]


async def _tokens(service: Service, call: Call, request: TokenizePrompt | ChatInput) -> list[int]:
    prompter = service.prompter
    if isinstance(request, ChatInput):
        return await work_on_chat(prompter, call, lambda: request, prompter.tokenize_chat)
    check_size_without_images(len(call.body))
    encode = partial(prompter.tokenize_text, request.prompt, request.add_special_tokens)
    return await work_on(call.body, encode)
