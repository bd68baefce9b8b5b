"""Tiny and published configs of Gemma."""

CONFIGS = {}
GGUF_FILES = {}
PUBLISHED = {}
