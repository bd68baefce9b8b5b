"""The tokenizer, for clients and routers that have none of their own."""

from functools import partial

from typing_extensions import TypedDict

from shunter.chat import ChatInput, RawInput, validate
from shunter.chat.inputs import TokenIds
from shunter.chat.validation import Input
from shunter.errors import RequestError
from shunter.server.bodies import Json, digest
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
    tokens: list[int]
    count: int


class DetailedTokens(Tokens):
    max_model_len: int
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class Rendered(TypedDict):
    token_ids: list[int]


@router.post("/tokenize", body=TokenizePrompt | TokenizeChat, reply=DetailedTokens)
async def tokenize(service: Service, call: Call) -> Reply:
    """The tokens of a prompt or a whole conversation, in vLLM's shape."""

    def work(body: Json) -> DetailedTokens:
        options = validate(TokenizeOptions, body)
        check_model(service, options.model)
        if body.get("messages") is not None:
            tokens = service.prompter.tokenize_chat(validate(ChatInput, body))
        else:
            request = validate(TokenizePrompt, body)
            tokens = service.prompter.tokenize_text(request.prompt, request.add_special_tokens)
        entry = service.generator.spellings.entry
        return DetailedTokens(
            tokens=tokens,
            count=len(tokens),
            max_model_len=service.engine.context,
            token_strs=[entry(token) for token in tokens] if options.return_token_strs else None,
        )

    return await digest(call.body, work)


@router.post("/v1/tokenize", body=TokenizeText | ChatInput, reply=Tokens)
async def count_tokens(service: Service, call: Call) -> Reply:
    """The tokens of a text or a whole conversation, in vllm-i64's shape."""

    def work(body: Json) -> Tokens:
        if body.get("messages"):
            tokens = service.prompter.tokenize_chat(validate(ChatInput, body))
        elif body.get("text") is not None:
            tokens = service.prompter.tokenize_text(validate(TokenizeText, body).text)
        else:
            raise RequestError("Either text or messages is required", param="text")
        return Tokens(tokens=tokens, count=len(tokens))

    return await digest(call.body, work)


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
        "chat_template": service.prompter.template.source,
        "model_max_length": service.engine.context,
    }


@router.post("/v1/chat/completions/render", body=ChatInput, reply=Rendered)
async def render_chat(service: Service, call: Call) -> Reply:
    """The tokens that a chat request would give the model, after any shortening."""
    return (await _render(service, call, chat=True))[0]


@router.post("/v1/completions/render", body=RawInput, reply=list[Rendered])
async def render_prompts(service: Service, call: Call) -> Reply:
    """The tokens that each prompt of a completion request would give the model."""
    return await _render(service, call, chat=False)


async def _render(service: Service, call: Call, *, chat: bool) -> list[Rendered]:
    prompts = await digest(call.body, partial(service.prompter.read, caller=call.caller, chat=chat))
    return [Rendered(token_ids=prompt.tokens) for prompt in prompts]
