"""What to route to, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from yarl import URL

from shunter.errors import ShunterError


class Logic(StrEnum):
    ROUNDROBIN = "roundrobin"
    SESSION = "session"
    PREFIXAWARE = "prefixaware"
    KVAWARE = "kvaware"
    LOADAWARE = "loadaware"

    @property
    def reads_tokens(self) -> bool:
        return self in (Logic.KVAWARE, Logic.LOADAWARE)


@dataclass(frozen=True, slots=True)
class Routing:
    logic: Logic = field(default=Logic.KVAWARE, metadata={"flag": "--routing-logic"})
    session_key: str | None = None
    """The name of a header, or else of a field of the body."""
    prefix_min_match_length: int = 0
    """In characters."""
    loadaware_beta: float = 1.0

    def __post_init__(self) -> None:
        if self.logic is Logic.SESSION and not self.session_key:
            raise ShunterError("Routing by session needs a session key")


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    model: str | None = None
    """None asks the engine."""
    model_type: str | None = None
    """What it must generate to prove itself healthy, if `/health` is not enough."""
    host: str | None = None
    """The DNS name that the URL's address came from."""


@dataclass(frozen=True, slots=True)
class DynamicConfig:
    """The part of the settings that can change while the router runs."""

    targets: Sequence[Target] = field(default_factory=list, metadata={"flag": "--static-backends"})
    aliases: Mapping[str, str] = field(default_factory=dict, metadata={"flag": "--static-aliases"})
    routing: Routing = Routing()


@dataclass(frozen=True, slots=True)
class RouterSettings:
    tokenizer: str | None = None
    backend_api_key: str | None = None
    """None passes each caller's own key on."""
    failovers: int = 2
    """How many more back ends one request may try."""
    poll_interval: float = 2
    generation_interval: float = field(
        default=60, metadata={"flag": "--static-backend-health-check-interval"}
    )
    health_timeout: float = 10


MODEL_TYPES = ("chat", "completion", "vision", "embeddings", "rerank")


def parse_targets(
    urls: Sequence[str], models: Sequence[str], model_types: Sequence[str] = ()
) -> list[Target]:
    """The lists are parallel, but one name stands for all."""
    if unknown := set(model_types) - set(MODEL_TYPES):
        raise ShunterError(f"A model type is one of {', '.join(MODEL_TYPES)}, not {min(unknown)!r}")
    columns = _one_each(models, urls, "models"), _one_each(model_types, urls, "model types")
    return [Target(_checked(url), *rest) for url, *rest in zip(urls, *columns, strict=True)]


def parse_aliases(pairs: Sequence[str]) -> dict[str, str]:
    aliases = {}
    for pair in pairs:
        alias, _, model = pair.partition(":")
        if not alias or not model:
            raise ShunterError(f"An alias must be written alias:model, not {pair!r}")
        aliases[alias] = model
    return aliases


def comma_list(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _one_each(values: Sequence[str], urls: Sequence[str], what: str) -> Sequence[str | None]:
    if len(values) <= 1:
        return [values[0] if values else None] * len(urls)
    if len(values) != len(urls):
        raise ShunterError(f"There are {len(urls)} back ends but {len(values)} {what}")
    return values


def _checked(text: str) -> str:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.user or url.password:
        raise ShunterError("A back end's URL cannot hold credentials; use --backend-api-key")
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise ShunterError(f"A back end must be a URL such as http://127.0.0.1:8000, not {text!r}")
    return str(url).rstrip("/")
