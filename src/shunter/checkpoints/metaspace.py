"""SentencePiece's marking of spaces, for text that has special tokens in it."""

from typing import Literal

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

MARK = "▁"

Prefix = Literal["never", "first", "always"]
"""Which runs of text between added tokens start with a mark, as if they were encoded alone."""


def mark_spaces(tokenizer: Tokenizer, prefix: Prefix, *, collapse: bool = False) -> None:
    """With `collapse`, a run of spaces counts as one, and as none at either end.

    After a special token, Llama 2's template leaves the mark to the tokenizer, and Mistral's
    writes it as a space. So it is added there only if it is absent.
    """
    tokenizer.normalizer = normalizers.Replace(" ", MARK)
    if collapse:
        # A leading space stands in for the prefix, if there is one.
        ends = r"\A | \z" if prefix == "never" else r" \z"
        steps = [(" +", " "), (ends, ""), (" ", MARK)]
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Replace(Regex(pattern), text) for pattern, text in steps]
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(MARK, prefix, split=False)
    elif prefix != "never":
        # The first step finds no space left, so it always gives the start of the text one.
        start = pre_tokenizers.Metaspace(" ", "first", split=False)
        others = pre_tokenizers.Metaspace(MARK, prefix, split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([start, others])


def doubles_marks(tokenizer: Tokenizer) -> bool:
    """Older `tokenizer.json` files add a mark after a special token even before a space."""
    steps = tokenizer.normalizer
    return (
        tokenizer.pre_tokenizer is None
        and isinstance(steps, normalizers.Sequence)
        and len(steps) == 2
        and steps.normalize_str("a b") == f"{MARK}a{MARK}b"
    )
