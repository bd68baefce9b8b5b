"""Checks the settings that keep callers out. One that is empty or cannot work stops the start.

An empty one is most likely an unset shell variable, which must not leave a server open.
"""

from collections.abc import Callable
from pathlib import Path

from shunter import environment
from shunter.cli.flags import variable_for
from shunter.errors import ShunterError
from shunter.http.origins import ANY, OPAQUE, parse_authority, parse_origin

MAX_KEY_BYTES = 8192


def refuse_empty(flag: str, value: str | None) -> None:
    """Typer reads an empty variable as unset, so None sends this to look for itself."""
    _refuse_empty(*_given(flag, value))


def checked_key(flag: str, value: str | None) -> str | None:
    return _checked_key(*_given(flag, value))


def key_from(variable: str) -> str | None:
    return _checked_key(variable, environment.raw(variable))


def key_in(file: Path | None) -> str | None:
    """Its one line, apart from blank ones and comments, which begin with `#`."""
    if file is None:
        refuse_empty("--api-key-file", None)
        return None
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise ShunterError(f"cannot read --api-key-file: {error}") from None
    keys = [line for line in lines if line and not line.startswith("#")]
    if len(keys) != 1:
        raise ShunterError(f"--api-key-file holds {len(keys)} keys, and a server has one")
    return _checked_key("The key in --api-key-file", keys[0])


def checked_origins(value: str | None) -> tuple[str, ...]:
    advice = "write a scheme, a host in ASCII and any port, as in https://app.example:8443"
    return _checked_list("--allowed-origins", value, _origin, advice)


def checked_hosts(value: str | None) -> tuple[str, ...]:
    advice = "write a whole name in ASCII, without a scheme or port, as in llm.example"
    return _checked_list("--allowed-hosts", value, _host, advice)


def _given(flag: str, value: str | None) -> tuple[str, str | None]:
    """Where the value came from, and the value."""
    variable = variable_for(flag)
    inherited = environment.raw(variable)
    return (variable, inherited) if value in (None, inherited) else (flag, value)


def _refuse_empty(source: str, value: str | None) -> None:
    if value is not None and not value.strip():
        raise ShunterError(f"{source} is empty. Give it a value, or leave it out altogether")


def _checked_key(source: str, key: str | None) -> str | None:
    """The message never holds the key."""
    _refuse_empty(source, key)
    if key is None:
        return None
    if "\n" in key or "\r" in key:
        fault = "has a line break in it, as a key read from a file often does"
    elif key != key.strip():
        fault = "begins or ends with white space"
    elif not key.isprintable():
        fault = "has a control character or an invisible one in it"
    elif len(key.encode()) > MAX_KEY_BYTES:
        fault = f"is longer than {MAX_KEY_BYTES} bytes"
    else:
        return key
    raise ShunterError(f"{source} {fault}, so clients could not send it in a header")


def _checked_list(
    flag: str, value: str | None, spell: Callable[[str], str | None], advice: str
) -> tuple[str, ...]:
    source, value = _given(flag, value)
    if value is None:
        return ()
    items = value.replace(",", " ").split()
    _refuse_empty(source, "".join(items))
    spelt = []
    for item in items:
        if not (spelling := item if item == ANY else spell(item)):
            raise ShunterError(f"{source} has {item!r}, which can never match: {advice}")
        spelt.append(spelling)
    return tuple(spelt)


def _origin(text: str) -> str | None:
    if text == OPAQUE:
        return text
    origin = parse_origin(text) or parse_origin(text.removesuffix("/"))
    # A WebSocket's origin is that of the page that opens it.
    if not origin or origin.scheme in ("ws", "wss") or origin.authority.host.startswith("."):
        return None
    return str(origin)


def _host(text: str) -> str | None:
    authority = parse_authority(text) or parse_authority(f"[{text}]")
    if not authority or authority.port is not None or authority.host.startswith("."):
        return None
    return authority.host
