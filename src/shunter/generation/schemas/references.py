"""Finds what a schema's `$ref`s point to."""

from urllib.parse import unquote, urldefrag, urljoin

from shunter.chat.tools import Schema

_BASE = "file:///"
_LONGEST_ADDRESS = 2048


class References:
    """Only the schema itself is searched. Nothing is ever fetched."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._bases: dict[int, str] = {}
        self._named: dict[str, object] = {}

    def target(self, referrer: Schema) -> Schema | bool | None:
        """Raises `ValueError` for an address that is malformed."""
        reference = referrer["$ref"]
        if not isinstance(reference, str):
            return None
        if not self._named:
            self._named[_BASE] = self._root
            self._index(self._root, _BASE)
        address = _joined(self._bases.get(id(referrer), _BASE), reference)
        resource, pointer = urldefrag(address)
        if pointer.startswith("/") and address not in self._named:
            found = self._named.get(resource)
            for step in unquote(pointer).split("/")[1:]:
                found = _member(found, step.replace("~1", "/").replace("~0", "~"))
        else:
            found = self._named.get(address)
        return found if isinstance(found, dict | bool) else None

    def _index(self, value: object, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id"), str):
                address = _joined(base, name)
                self._named[address], base = value, urldefrag(address).url
            if isinstance(anchor := value.get("$anchor"), str):
                self._named[f"{base}#{anchor}"] = value
            if "$ref" in value:
                self._bases[id(value)] = base
        for member in value.values() if isinstance(value, dict) else _items(value):
            if isinstance(member, dict | list):
                self._index(member, base)


def _joined(base: str, address: str) -> str:
    if len(base) + len(address) > _LONGEST_ADDRESS:
        raise ValueError(f"$id and $ref can have at most {_LONGEST_ADDRESS} characters")
    # `urljoin` knows nothing of schemes such as `urn`.
    whole = base + address if address.startswith("#") else urljoin(base, address)
    return whole.removesuffix("#")


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _member(value: object, name: str) -> object:
    if isinstance(value, dict):
        return value.get(name)
    items = _items(value)
    return items[int(name)] if name.isdecimal() and int(name) < len(items) else None
