"""Fetches images for callers, without lending them this server's place in the network."""

import asyncio
import ipaddress
import re
import socket
import string
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import aiohttp
from yarl import URL

from shunter.errors import LoadError, RequestError

MAX_REDIRECTS = 5

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Resolver = Callable[[str], Sequence[str]]

_DOMAIN = re.compile(r"\*|(\*\.)?[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECT_SECONDS = 5
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")

# A look-up cannot be interrupted. In these threads, one that hangs does not outstay a deadline.
_LOOK_UPS = ThreadPoolExecutor(8, "shunter-dns")


def is_public(address: Address) -> bool:
    """An IPv6 address that carries an IPv4 one is judged by that."""
    if isinstance(address, ipaddress.IPv6Address):
        if address in _NAT64:
            return is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if carried := address.ipv4_mapped or address.sixtofour:
            return is_public(carried)
        return address.is_global and address in _GLOBAL_UNICAST
    return address.is_global and not address.is_multicast


def _look_up(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class Fetcher:
    """At every hop the host must be allowed, and each of its addresses public or itself allowed.

    The connection goes to an address that was checked. No name is looked up a second time.
    """

    def __init__(self, allowed: Collection[str], resolve: Resolver = _look_up) -> None:
        self._resolve = resolve
        self._domains: set[str] = set()
        self._addresses: set[Address] = set()
        for entry in allowed:
            if address := _as_address(entry):
                self._addresses.add(address)
            elif _DOMAIN.fullmatch(entry.lower()):
                self._domains.add(entry.lower())
            else:
                wanted = "a host name, *.NAME, * or an address"
                raise LoadError(f"--allowed-media-domains: {entry!r} is not {wanted}")

    def fetch(self, url: str, max_bytes: int, seconds: float) -> bytes:
        """Blocks. An event loop of its own puts one deadline on all of the exchange."""
        try:
            # Not `asyncio.run`, which refuses a thread that has a loop, as a notebook's does.
            with ThreadPoolExecutor(1) as thread:
                fetching = asyncio.wait_for(self._follow(url, max_bytes), seconds)
                return thread.submit(asyncio.run, fetching).result()
        except TimeoutError:
            raise RequestError("fetching it took too long") from None
        except ValueError:
            raise RequestError("its URL, or one that it redirects to, is malformed") from None
        except (aiohttp.ClientError, OSError):
            raise RequestError("its host could not be reached, or broke off") from None

    async def _follow(self, start: str, max_bytes: int) -> bytes:
        url = _parse(start)
        async with aiohttp.ClientSession(
            headers={"Accept": "image/*", "Accept-Encoding": "identity"},
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            auto_decompress=False,
        ) as session:
            for _ in range(MAX_REDIRECTS + 1):
                async with await _get(session, url, await self._vet(url)) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _read(response, max_bytes)
                    url = url.join(_parse(response.headers["Location"]))
        raise RequestError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _vet(self, url: URL) -> list[Address]:
        if url.scheme not in ("http", "https") or not (host := url.raw_host):
            raise RequestError("only http and https URLs with a host are fetched")
        if not self._allows(host):
            raise RequestError(f"{host[:255]} is not among this server's --allowed-media-domains")
        found = await asyncio.wrap_future(_LOOK_UPS.submit(self._resolve, host))
        addresses = [ipaddress.ip_address(each) for each in found]
        if not all(is_public(each) or each in self._addresses for each in addresses):
            raise RequestError(f"{host} has an address that is not public")
        return addresses

    def _allows(self, host: str) -> bool:
        if address := _as_address(host):
            return address in self._addresses or "*" in self._domains
        name = host.lower().removesuffix(".")
        suffixes = (domain[1:] for domain in self._domains if domain.startswith("*"))
        return name in self._domains or name.endswith(tuple(suffixes))


def _parse(text: str) -> URL:
    """Escapes stay as they were written, because a URL may be signed."""
    return URL(quote(text, safe=string.punctuation), encoded=True)


async def _get(
    session: aiohttp.ClientSession, url: URL, addresses: Sequence[Address]
) -> aiohttp.ClientResponse:
    """From the first address that answers. The certificate must still be the name's."""
    for address in addresses:
        try:
            return await session.get(
                url.with_host(str(address)),
                headers={"Host": url.with_user(None).raw_authority.lower()},
                server_hostname=url.raw_host if url.scheme == "https" else None,
                allow_redirects=False,
            )
        except aiohttp.ClientConnectorCertificateError:
            raise RequestError("its host's certificate is not valid") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            continue
    raise ConnectionError


async def _read(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise RequestError(f"its host answered with status {response.status}")
    too_large = RequestError(f"it is larger than the limit of {max_bytes / 2**20:g} MiB")
    if (response.content_length or 0) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


def _as_address(text: str) -> Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
