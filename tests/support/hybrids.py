"""Tiny and published configs of LFM2, Granite 4-H and Nemotron-H."""

CONFIGS = {}
GGUF_FILES = {}
PUBLISHED = {}
