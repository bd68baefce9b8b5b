"""What the router's own replies hold."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict


class RoutedModel(TypedDict, extra_items=Any):  # type: ignore[call-arg]
    """It also has whatever else its back end lists."""

    id: str
    object: str
    owned_by: str
    created: int


class RoutedModels(TypedDict):
    object: Literal["list"]
    data: list[RoutedModel]


class BackendStatus(TypedDict):
    url: str
    model: str | None
    healthy: bool
    problem: str | None
    tokenizer: str | None
    system_fingerprint: str | None
    fingerprint_mismatch: bool
    index: Literal["events", "history"] | None
    indexed_blocks: int
    requests: int


class RouterHealth(TypedDict):
    """The optional fields need the key."""

    status: Literal["ok", "degraded", "unavailable"]
    healthy_backends: int
    tokenizer_mismatches: int
    fingerprint_mismatches: int
    discovery_problem: NotRequired[str | None]
    backends: NotRequired[list[BackendStatus]]


class Version(TypedDict):
    version: str
