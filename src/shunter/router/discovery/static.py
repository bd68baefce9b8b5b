"""Finds the engines that should exist now: from flags, a file that may change, and DNS."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ValidationError
from yarl import URL

from shunter.errors import ShunterError
from shunter.router import settings
from shunter.router.settings import DynamicConfig, Logic, Target, comma_list, parse_targets

_Names = Annotated[
    list[str], BeforeValidator(lambda value: comma_list(value) if isinstance(value, str) else value)
]


class _ModelEntry(BaseModel, extra="forbid"):
    static_backends: _Names
    static_model_type: _Names = []


class _ConfigFile(BaseModel, extra="forbid"):
    """production-stack's, in both of its shapes. What it leaves out, the flags decide."""

    service_discovery: Literal["static"] = "static"
    static_backends: _Names | None = None
    static_models: _Names | dict[str, _ModelEntry] = []
    static_model_types: _Names = []
    static_aliases: _Names | dict[str, str] | None = None
    routing_logic: Logic | None = None
    session_key: str | None = None

    def over(self, flags: DynamicConfig) -> DynamicConfig:
        aliases = self.static_aliases
        if isinstance(aliases, list):
            aliases = settings.parse_aliases(aliases)
        routing = replace(
            flags.routing,
            logic=self.routing_logic or flags.routing.logic,
            session_key=self.session_key or flags.routing.session_key,
        )
        targets = self._targets(flags.targets)
        return DynamicConfig(targets, flags.aliases if aliases is None else aliases, routing)

    def _targets(self, flagged: Sequence[Target]) -> list[Target]:
        models, model_types = self.static_models, self.static_model_types
        if isinstance(models, dict):
            return [
                target
                for model, entry in models.items()
                for target in parse_targets(entry.static_backends, [model], entry.static_model_type)
            ]
        if self.static_backends is not None:
            return parse_targets(self.static_backends, models, model_types)
        described = parse_targets([target.url for target in flagged], models, model_types)
        return [
            Target(old.url, new.model or old.model, new.model_type or old.model_type)
            for old, new in zip(flagged, described, strict=True)
        ]


def read_config(path: Path, flags: DynamicConfig) -> DynamicConfig:
    """JSON is YAML too."""
    try:
        return _ConfigFile.model_validate(yaml.safe_load(path.read_bytes())).over(flags)
    except OSError as error:
        reason = str(error.strerror)
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{first['loc'][0]}: {first['msg']}" if first["loc"] else "it is not a mapping"
    # The parser lets out the last two, for a date that does not exist and for deep nesting.
    except (ShunterError, yaml.YAMLError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
    raise ShunterError(f"{path} cannot be used: {reason}")


async def resolve(name: str) -> list[str]:
    """One family only, or a host with an address in each would count twice."""
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    family = min(entry[0] for entry in found)
    return sorted({str(entry[4][0]) for entry in found if entry[0] == family})


@dataclass(slots=True)
class StaticDiscovery:
    """A `Discovery` in which a DNS name stands for every one of its addresses."""

    flags: DynamicConfig
    file: Path | None = None
    resolver: Callable[[str], Awaitable[Sequence[str]]] = resolve
    _addresses: dict[str, Sequence[str]] = field(default_factory=dict)

    async def __call__(self) -> DynamicConfig:
        config = self.flags
        if self.file:
            config = await asyncio.to_thread(read_config, self.file, config)
        names = list({name for target in config.targets if (name := _dns_name(target))})
        addresses = await asyncio.gather(*map(self._look_up, names))
        self._addresses = dict(zip(names, addresses, strict=True))
        return replace(config, targets=[each for t in config.targets for each in self._expand(t)])

    async def _look_up(self, name: str) -> Sequence[str]:
        try:
            return await self.resolver(name)
        except (OSError, UnicodeError):
            # A failing DNS server is no reason to drop engines that work.
            return self._addresses.get(name, ())

    def _expand(self, target: Target) -> list[Target]:
        url = URL(target.url)
        return [
            replace(target, url=str(url.with_host(address)).rstrip("/"), host=url.raw_authority)
            for address in self._addresses.get(_dns_name(target) or "", ())
        ] or [target]


def _dns_name(target: Target) -> str | None:
    """An HTTPS name stays whole, since its certificate is not for its addresses."""
    url = URL(target.url)
    try:
        ipaddress.ip_address(url.host or "")
    except ValueError:
        return url.host if url.scheme == "http" and url.host != "localhost" else None
    return None
