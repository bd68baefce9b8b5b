"""Opens the images of a request, within limits."""

import base64
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from shunter.errors import RequestError
from shunter.vision.stages import Vision
from shunter.vision.tiling import Size, Tiling

MAX_IMAGE_BYTES = 20 << 20

# For all of a request's images together. A chat sends its earlier ones again at every turn.
MAX_IMAGES = 256
MAX_TOTAL_BYTES = 64 << 20
MAX_TOTAL_PIXELS = 1 << 29
MAX_FETCH_SECONDS = 30

_REMEMBERED_IMAGES = 4096
_LENIENT_BASE64 = bytes.maketrans(b"-_", b"+/"), b" \t\r\n="


class ImageUrl(NamedTuple):
    url: str
    tiled: bool = True
    optional: bool = False
    """If it cannot be used, it is left out instead of failing the request."""


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    """A file that is known to decode. It stays compressed until the engine wants its rows."""

    data: bytes = field(repr=False)
    digest: bytes
    """Equal for two images only if their rows are."""
    tiling: Tiling
    rows: int
    """One for each placeholder of its tiling."""


class ImageReader:
    """Safe to share between threads."""

    def __init__(self, vision: Vision, allowed_domains: Collection[str] = ()) -> None:
        self.placeholder = vision.placeholder
        self.marker = vision.marker or vision.placeholder
        self._vision = vision
        self._fetcher = None
        if allowed_domains:
            from shunter.vision.remote import Fetcher  # Its HTTP client is slow to import.

            self._fetcher = Fetcher(allowed_domains)
        self._known: OrderedDict[tuple[bytes, bytes, bool], tuple[Tiling, bytes]] = OrderedDict()
        self._lock = threading.Lock()

    def open(self, urls: Sequence[ImageUrl], scope: bytes) -> list[Image | None]:
        """Nothing is decoded until all have passed the limits, nor twice within a `scope`.

        Of optional images, the newest have the first claim on what the limits leave.
        """
        from shunter.vision import pixels  # Pillow is loaded only where there are images.

        order = [index for index, url in enumerate(urls) if not url.optional]
        if len(order) > MAX_IMAGES:
            raise RequestError(f"A request can hold at most {MAX_IMAGES} images", param="messages")
        order += [index for index in reversed(range(len(urls))) if urls[index].optional]
        deadline = time.monotonic() + MAX_FETCH_SECONDS
        files, total_bytes, total_pixels = {}, 0, 0
        for index in order[:MAX_IMAGES]:
            with _blamed(index, urls[index]):
                data = self._read(urls[index].url, deadline)
                total_bytes += len(data)
                total_pixels += pixels.count_pixels(data)
                if total_bytes > MAX_TOTAL_BYTES or total_pixels > MAX_TOTAL_PIXELS:
                    raise RequestError(
                        f"a request's images together can have at most {MAX_TOTAL_BYTES >> 20} "
                        f"MiB and {MAX_TOTAL_PIXELS:,} pixels"
                    )
                files[index] = data
            if total_bytes > MAX_TOTAL_BYTES or total_pixels > MAX_TOTAL_PIXELS:
                break
        images: list[Image | None] = [None] * len(urls)
        for index, data in files.items():
            with _blamed(index, urls[index]):
                tiling, digest = self._identify(data, urls[index].tiled, scope)
                rows = tiling.text.count(self.placeholder)
                images[index] = Image(data, digest, tiling, rows)
        return images

    def _read(self, url: str, deadline: float) -> bytes:
        scheme = url[:8].lower()
        if scheme.startswith("data:"):
            return _decode_data_url(url)
        if not scheme.startswith(("http://", "https://")):
            raise RequestError("its URL must begin with data:, http:// or https://")
        if not self._fetcher:
            raise RequestError(
                "this server fetches no images (see --allowed-media-domains), so send a data: URL"
            )
        return self._fetcher.fetch(url, MAX_IMAGE_BYTES, deadline - time.monotonic())

    def _identify(self, data: bytes, tiled: bool, scope: bytes) -> tuple[Tiling, bytes]:
        from shunter.vision import pixels

        key = scope, hashlib.sha256(data).digest(), tiled
        if not (known := self._known.get(key)):
            choose, resampling = partial(self._choose_tiling, tiled=tiled), self._vision.resampling
            known = pixels.DECODER.submit(pixels.identify, data, choose, resampling).result()
        with self._lock:
            self._known[key] = known
            self._known.move_to_end(key)
            if len(self._known) > _REMEMBERED_IMAGES:
                self._known.popitem(last=False)
        return known

    def _choose_tiling(self, size: Size, tiled: bool) -> Tiling:
        tiling = self._vision.choose_tiling(size, tiled)
        largest = max(view.tile.width * view.tile.height for view in tiling.views)
        if largest > self._vision.max_patches * self._vision.patch_size**2:
            raise RequestError(f"at {size.width} by {size.height}, it is too thin for this model")
        return tiling


def _decode_data_url(url: str) -> bytes:
    """The stated media type is often wrong, so it is not read."""
    header, _, payload = url.partition(",")
    if not header.rstrip().lower().endswith(";base64"):
        raise RequestError("a data: URL must have the form data:TYPE;base64,DATA")
    try:
        digits = unquote(payload).encode("ascii").translate(*_LENIENT_BASE64)
        if len(digits) * 3 // 4 > MAX_IMAGE_BYTES:
            raise RequestError(f"it is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RequestError("its data is not valid base64") from None


@contextmanager
def _blamed(index: int, url: ImageUrl) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if not url.optional:
            message = f"Image {index + 1} cannot be used: {error}"
            raise RequestError(message, param="messages", code="invalid_image") from None
