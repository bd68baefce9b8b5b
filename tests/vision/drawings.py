"""Images for the tests, and the parts of a message that carry them."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def shape(kind, colour, size=(512, 512)):
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    draw = ImageDraw.Draw(image)
    if kind == "triangle":
        draw.regular_polygon((x, y, radius), 3, fill=colour)
    else:
        outline = {"circle": draw.ellipse, "square": draw.rectangle}[kind]
        outline((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image


def word(text, size=(512, 256)):
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(min(size[0] // len(text), size[1] // 2))
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), text, "black", font, anchor="mm")
    return image


def noise(width, height, seed=0):
    """Blotches, so that neither scaling nor a misplaced tile goes unnoticed."""
    blotches = np.random.default_rng(seed).integers(256, size=(9, 11, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def part(image, detail="auto"):
    """From a Pillow image, a file's bytes or a URL."""
    url = saved(image) if isinstance(image, Image.Image) else image
    url = data_url(url) if isinstance(url, bytes) else url
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def user(*content, detail="auto"):
    """A message of texts, Pillow images and ready parts."""

    def as_part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return item if isinstance(item, dict) else part(item, detail)

    return {"role": "user", "content": [as_part(item) for item in content]}
