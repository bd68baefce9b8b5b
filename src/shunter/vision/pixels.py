"""Image files, as people send them, to upright RGB tiles."""

import hashlib
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shunter.errors import RequestError
from shunter.plan import Array
from shunter.vision.tiling import Size, Tiling

MAX_PIXELS = 1 << 26
"""8192 by 8192: more than a phone's 48 or 64 megapixels."""
MAX_SIDE = 1 << 16

DECODER = ThreadPoolExecutor(1, "shunter-images")
"""A decoded image can take hundreds of megabytes, so images take turns."""

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"


def count_pixels(data: bytes) -> int:
    """Reads only the header."""
    with _opened(data) as image:
        return image.width * image.height


def identify(
    data: bytes, choose_tiling: Callable[[Size], Tiling], resampling: int
) -> tuple[Tiling, bytes]:
    """The image's tiling, and a digest of its tiles. Damage to any of the file shows now.

    A digest of the file would not do: another build of Pillow can make other pixels of it.
    """
    image = _decoded(data)
    tiling = choose_tiling(Size(*image.size))
    digest = hashlib.sha256()
    for tile in _tiles(image, tiling, resampling):
        digest.update(repr(tile.shape).encode() + tile.tobytes())
    return tiling, digest.digest()


def cut_tiles(data: bytes, tiling: Tiling, resampling: int) -> list[Array]:
    """Each is `[height, width, 3]`, in bytes."""
    return _tiles(_decoded(data), tiling, resampling)


def _decoded(data: bytes) -> Image.Image:
    with _opened(data) as image:
        return _on_white(_upright(image))


def _tiles(image: Image.Image, tiling: Tiling, resampling: int) -> list[Array]:
    copies: dict[tuple[Size, ...], Image.Image] = {(): image}
    tiles = []
    for view in tiling.views:
        for count, size in enumerate(view.resizes, 1):
            if (steps := view.resizes[:count]) not in copies:
                copies[steps] = copies[steps[:-1]].resize(size, resampling)
        for band in np.vsplit(np.asarray(copies[view.resizes]), view.rows):
            tiles += np.hsplit(band, view.columns)
    return tiles


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # Broken metadata is common, and no reason to refuse the pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # Pillow would clip these levels, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """The contents tell the format. Of an animation, only the first frame is read."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise RequestError(f"it is {image.width} by {image.height} pixels; {_TOO_LARGE}")
            yield image
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"it is too large; {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise RequestError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own ways.
        raise RequestError(f"the file is damaged: {error}") from None
