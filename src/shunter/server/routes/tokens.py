"""The tokenizer, for clients and routers that have none of their own."""

from collections.abc import Iterable
from functools import partial

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from shunter.chat import ChatInput, Prompt, RawInput
from shunter.chat.inputs import TokenIds
from shunter.chat.prompter import OpenedImages
from shunter.errors import RequestError
from shunter.http.bodies import with_json
from shunter.http.calls import KEYED, CurrentCall, body
from shunter.http.responses import long_response
from shunter.protocols import MAX_CHAT_BYTES
from shunter.protocols.llama_server.tokens import Piece, TokenizeContent, pieces
from shunter.server.preprocess import preprocess
from shunter.server.routes.models import check_model
from shunter.server.service import AnyModel, Service, report_losses
from shunter.validation import Input, Json, validate

router = APIRouter(dependencies=[KEYED])

_chat_body = partial(body, limit=MAX_CHAT_BYTES)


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


class Pieces(TypedDict):
    tokens: Iterable[Piece]
    count: int


class PromptText(TypedDict):
    prompt: str


class Detokenized(PromptText):
    content: str
    """The same text, under llama-server's name."""


class TokenizerInfo(TypedDict, extra_items=str):  # type: ignore[call-arg]
    """A tokenizer's other special tokens are here too."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None
    model_max_length: int


class Rendered(TypedDict):
    token_ids: Iterable[int]


@router.post(
    "/tokenize",
    dependencies=_chat_body(TokenizePrompt, TokenizeChat, TokenizeContent),
    response_model=DetailedTokens | Pieces,
)
async def tokenize(service: AnyModel, call: CurrentCall) -> Response:
    """The tokens of a `prompt` or of `messages`, as in vLLM, or of llama-server's `content`."""

    def read(fields: Json) -> TokenizePrompt | TokenizeChat | TokenizeContent:
        check_model(service, validate(TokenizeOptions, fields).model)
        if fields.get("messages") is not None:
            return validate(TokenizeChat, fields)
        if fields.get("content") is not None and fields.get("prompt") is None:
            return validate(TokenizeContent, fields)
        return validate(TokenizePrompt, fields)

    def work(
        request: TokenizePrompt | TokenizeChat | TokenizeContent, images: OpenedImages
    ) -> DetailedTokens | Pieces:
        spellings = service.prompter.tokenizer.token_pieces
        if isinstance(request, TokenizeContent):
            tokens, named = request.tokens(service.prompter), False
            _check_ids(service, tokens, "content")
            if request.with_pieces:
                return Pieces(tokens=pieces(tokens, spellings), count=len(tokens))
        else:
            tokens, named = _tokens(service, request, images), request.return_token_strs
        return DetailedTokens(
            tokens=iter(tokens),
            count=len(tokens),
            max_model_len=service.engine.context,
            token_strs=map(spellings.entry, tokens) if named else None,
        )

    return await long_response(await preprocess(service.prompter, call, read, work))


@router.post(
    "/v1/tokenize", dependencies=_chat_body(TokenizeText, ChatInput), response_model=Tokens
)
async def count_tokens(service: AnyModel, call: CurrentCall) -> Response:
    """The tokens of a text or a whole conversation, in vllm-i64's shape."""

    def read(fields: Json) -> TokenizePrompt | ChatInput:
        if fields.get("messages"):
            return validate(ChatInput, fields)
        if fields.get("text") is None:
            raise RequestError("Either text or messages is required", param="text")
        return TokenizePrompt(prompt=validate(TokenizeText, fields).text)

    tokens = await preprocess(service.prompter, call, read, partial(_tokens, service))
    return await long_response(Tokens(tokens=iter(tokens), count=len(tokens)))


@router.post("/detokenize", dependencies=body(DetokenizeRequest))
async def detokenize(service: AnyModel, call: CurrentCall) -> Detokenized:
    """The text of some tokens, special ones included."""

    def work(fields: Json) -> Detokenized:
        request = validate(DetokenizeRequest, fields)
        check_model(service, request.model)
        _check_ids(service, request.tokens, "tokens")
        text = service.prompter.tokenizer.decode(request.tokens, skip_special_tokens=False)
        return Detokenized(prompt=text, content=text)

    return await with_json(call.body, work)


@router.post("/apply-template", dependencies=_chat_body(ChatInput), response_model=PromptText)
async def apply_template(service: AnyModel, call: CurrentCall) -> Response:
    """A whole conversation as the text of a raw prompt, in llama-server's shape."""
    read = partial(service.dialect.validate, ChatInput)
    text = await preprocess(service.prompter, call, read, service.prompter.chat_text)
    return await long_response(PromptText(prompt=text))


@router.get("/tokenizer_info", response_model=TokenizerInfo)
async def tokenizer_info(service: AnyModel) -> dict[str, str | int | None]:
    """The special tokens' spellings and the chat template."""
    prompter = service.prompter
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **prompter.vocabulary.special_tokens,
        "chat_template": prompter.template.source if prompter.can_chat else None,
        "model_max_length": service.engine.context,
    }


@router.post(
    "/v1/chat/completions/render", dependencies=_chat_body(ChatInput), response_model=Rendered
)
async def render_chat(service: AnyModel, call: CurrentCall) -> Response:
    """The tokens that a chat request would give the model, after any shortening."""
    prompt = await preprocess(
        service.prompter,
        call,
        partial(service.dialect.validate, ChatInput),
        lambda request, images: service.prompter.chat(request, call.caller, images),
    )
    report_losses(call, [prompt])
    return await long_response(Rendered(token_ids=iter(prompt.tokens)))


@router.post("/v1/completions/render", dependencies=body(RawInput), response_model=list[Rendered])
async def render_prompts(service: AnyModel, call: CurrentCall) -> Response:
    """The tokens that each prompt of a completion request would give the model."""

    def work(fields: Json) -> list[Prompt]:
        return service.prompter.raw(service.dialect.validate(RawInput, fields), call.caller)

    prompts = await with_json(call.body, work)
    report_losses(call, prompts)
    return await long_response([Rendered(token_ids=iter(prompt.tokens)) for prompt in prompts])


def _check_ids(service: Service, tokens: list[int], param: str) -> None:
    if max(tokens, default=0) >= (size := service.engine.vocab_size):
        raise RequestError(f"Token ids must be below {size}", param=param)


def _tokens(
    service: Service, request: TokenizePrompt | ChatInput, images: OpenedImages
) -> list[int]:
    if isinstance(request, ChatInput):
        return service.prompter.tokenize_chat(request, images)
    return service.prompter.tokenize_text(request.prompt, request.add_special_tokens)
