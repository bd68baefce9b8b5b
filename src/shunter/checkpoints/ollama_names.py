"""What to type in place of a name from Ollama's registry, which Shunter does not read."""

import re

from shunter.checkpoints.catalogue import CATALOGUE

# Each name's repository of GGUF files, and its sizes. The first is what Ollama takes without a tag.
_REPOSITORIES = {
    "llama3.1": ("bartowski/Meta-Llama-3.1-{B}-Instruct-GGUF", "8b 70b"),
    "llama3.2": ("bartowski/Llama-3.2-{B}-Instruct-GGUF", "3b 1b"),
    "llama3.3": ("bartowski/Llama-3.3-{B}-Instruct-GGUF", "70b"),
    "qwen2.5": ("bartowski/Qwen2.5-{B}-Instruct-GGUF", "7b 0.5b 1.5b 3b 14b 32b 72b"),
    "qwen2.5-coder": ("bartowski/Qwen2.5-Coder-{B}-Instruct-GGUF", "7b 0.5b 1.5b 3b 14b 32b"),
    "qwen3": ("unsloth/Qwen3-{B}-GGUF", "8b 0.6b 1.7b 4b 14b 32b"),
    "gemma3": ("unsloth/gemma-3-{b}-it-GGUF", "4b 270m 1b 12b 27b"),
    "gpt-oss": ("ggml-org/gpt-oss-{b}-GGUF", "20b 120b"),
    "mistral": ("bartowski/Mistral-{B}-Instruct-v0.3-GGUF", "7b"),
    "smollm2": ("bartowski/SmolLM2-{B}-Instruct-GGUF", "1.7b 135m 360m"),
}
_NAME = re.compile(r"(?P<model>[a-z][\w.-]{0,80})(?::(?P<tag>[\w.-]{1,80}))?")


def ollama_advice(text: str) -> str | None:
    """None for a name that does not look like one of Ollama's."""
    if not (match := _NAME.fullmatch(text.lower())):
        return None
    model, tag = match["model"], match["tag"] or ""
    if not tag and model not in _REPOSITORIES:
        return None
    size = tag.removeprefix("latest").partition("-")[0]
    label = re.search(r"-(q\d\w*)$", tag)
    pattern, sizes = _REPOSITORIES.get(model, ("", ""))
    wanted = {_letters(model), _letters(model + size)}
    choices = [] if label else [name for name in CATALOGUE if _letters(name) in wanted]
    if pattern and (size := size or sizes.split()[0]) in sizes.split():
        repository = pattern.format(b=size, B=size.upper())
        choices.append(repository + (f":{label[1].upper()}" if label else ""))
    advice = " or ".join(choices) or "its GGUF repository, as in OWNER/MODEL-GGUF:Q4_K_M"
    return f"{text} looks like a name of Ollama's. Shunter takes models from the hub: try {advice}"


def _letters(name: str) -> str:
    return re.sub(r"[-_]", "", name)
