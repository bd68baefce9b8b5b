"""SentencePiece's marking of spaces, for text that has special tokens in it."""

from tokenizers import Tokenizer, normalizers, pre_tokenizers

MARK = "▁"


def mark_spaces(tokenizer: Tokenizer, *, prefix: bool) -> None:
    """With `prefix`, every run of text starts with a mark, as if it had been encoded alone.

    After a special token, Llama 2's template leaves that mark to the tokenizer, and Mistral's
    writes it as a space. So it is added there only if it is absent.
    """
    tokenizer.normalizer = normalizers.Replace(" ", MARK)
    if prefix:
        # The first step finds no space left, so it always gives the start of the text one.
        start = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        others = pre_tokenizers.Metaspace(MARK, prepend_scheme="always", split=False)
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
