"""From an image's URL to the rows that stand for it in a prompt.

A family describes its way of seeing as a `Vision`. An `ImageReader` opens a request's images and
says what they cost, and a `Tower` encodes them when the engine asks.
"""

from shunter.vision.reader import Image, ImageReader, ImageUrl
from shunter.vision.stages import Stage, Vision
from shunter.vision.tiling import Size, Tiling, View
from shunter.vision.tower import Tower

__all__ = ["Image", "ImageReader", "ImageUrl", "Size", "Stage", "Tiling", "Tower", "View", "Vision"]
