"""Images as people send them, and the limits on them."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image

from shunter.errors import RequestError
from shunter.vision import Tiling, View, pixels
from shunter.vision.reader import MAX_IMAGE_BYTES, MAX_IMAGES
from tests.vision.drawings import data_url, noise, part, saved, user
from tests.vision.loaded import load
from tests.vision.tiny import tiny_vision_model

PICTURE = noise(44, 36)
PNG = saved(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
ORANGE, WHITE = (255, 128, 0), (255, 255, 255)


def seen(data):
    whole, _ = pixels.identify(data, lambda size: Tiling((View((size,)),), ""), 0)
    (tile,) = pixels.cut_tiles(data, whole, 0)
    return tile.astype(int)


def plain(mode, colour):
    return Image.new(mode, (8, 8), colour)


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


FILES = {
    "png": (saved(plain("RGB", ORANGE)), ORANGE),
    "jpeg": (saved(plain("RGB", ORANGE), "JPEG"), ORANGE),
    "progressive jpeg": (saved(plain("RGB", ORANGE), "JPEG", progressive=True), ORANGE),
    "cmyk": (saved(plain("CMYK", (0, 127, 255, 0)), "JPEG"), ORANGE),
    "webp": (saved(plain("RGB", ORANGE), "WEBP"), ORANGE),
    "gif": (saved(plain("RGB", ORANGE), "GIF"), ORANGE),
    **{
        f"first frame of {format}": (
            saved(plain("RGB", ORANGE), format, save_all=True, append_images=[plain("RGB", 0)]),
            ORANGE,
        )
        for format in ("GIF", "WEBP", "PNG", "MPO")
    },
    "broken exif": (saved(plain("RGB", ORANGE), exif=b"Exif\0\0nonsense"), ORANGE),
    "grey": (saved(plain("L", 90), "JPEG"), (90, 90, 90)),
    "16-bit grey": (saved(plain("I;16", 90 * 257)), (90, 90, 90)),
    "1-bit": (saved(plain("1", 1)), WHITE),
    "transparent": (saved(plain("RGBA", (0, 0, 0, 0))), WHITE),
    "translucent": (saved(plain("RGBA", (0, 0, 255, 128)), "WEBP", lossless=True), (127, 127, 255)),
    "transparent grey": (saved(plain("LA", (0, 0))), WHITE),
    "transparent gif": (saved(plain("P", 0), "GIF", transparency=0), WHITE),
    "one pixel": (saved(Image.new("RGB", (1, 1), ORANGE)), ORANGE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_shows_its_colour(name, tiny):
    data, colour = FILES[name]
    assert np.abs(seen(data) - colour).max() <= 3
    assert np.isfinite(tiny.logits([user(part(data, "low"))])[1]).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_turns_a_photograph_upright(format, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    upright = np.rot90(seen(saved(PICTURE, format)), turns)
    np.testing.assert_array_equal(seen(saved(PICTURE, format, exif=exif)), upright)


@pytest.mark.parametrize(
    "url",
    [
        data_url(PNG, "image/jpeg"),
        data_url(PNG, ""),
        f"DATA:image/png;charset=utf-8;BASE64,{BASE64}",
        "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        "data:image/png;base64," + quote(BASE64, safe=""),
    ],
    ids=["wrong type", "no type", "capitals", "line breaks", "url-safe", "percent-encoded"],
)
def test_every_spelling_of_a_data_url_gives_the_file(url, tiny):
    for spelling in part(url), {"type": "image_url", "image_url": url}:
        assert tiny.prompt([user(spelling)]).images[0].image.data == PNG


REFUSED = {
    "not valid base64": "data:image/png;base64,not*base64",
    "must have the form": "data:image/png,abc",
    "not a PNG, JPEG, WebP or GIF": saved(PICTURE, "TIFF"),
    "it is not a PNG": b"",
    "damaged": saved(noise(300, 300), "JPEG")[:-2000],
    "9000 by 9000 pixels": png_claiming(9000, 9000),
    "1 by 70000 pixels": png_claiming(1, 70_000),
    "too large": png_claiming(60_000, 60_000),
    "limit of 20 MiB": "data:;base64," + "AAAA" * (MAX_IMAGE_BYTES // 3 + 1),
    "must begin with data:": f"file://{__file__}",
    "its URL must begin": __file__,
    "--allowed-media-domains": "http://127.0.0.1:1/image.png",
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_bad_image_is_named_with_its_fault(problem, tiny):
    with pytest.raises(RequestError, match=f"^Image 2 cannot be used: .*{problem}"):
        tiny.prompt([user(PICTURE, part(REFUSED[problem]))])


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ([PNG] * (MAX_IMAGES + 1), "at most 256 images"),
        ([PNG, png_claiming(9000, 9000)], "9000 by 9000"),
        ([png_claiming(8000, 8000)] * 9, "together can have at most"),
    ],
)
def test_limits_are_checked_before_anything_is_decoded(files, problem, tiny, monkeypatch):
    monkeypatch.delattr(pixels, "identify")
    with pytest.raises(RequestError, match=problem):
        tiny.prompt([user(*map(part, files))], cache_salt="unseen")


def test_a_sliver_that_would_need_an_enormous_tile_is_refused():
    with load(tiny_vision_model("minicpm")) as loaded:
        assert np.isfinite(loaded.logits([user(noise(2000, 2))])[1]).all()
        with pytest.raises(RequestError, match="too thin"):
            loaded.prompt([user(noise(3500, 1))])
