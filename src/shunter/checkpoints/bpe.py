"""Builds the two kinds of BPE tokenizer from the parts that files store."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from shunter.checkpoints.metaspace import MARK, Prefix, mark_spaces
from shunter.checkpoints.pre_tokenizers import Rule
from shunter.errors import LoadError

Merges = list[tuple[str, str]]

MAX_PIECE_LENGTH = 256
"""Of a SentencePiece token. Finding its merges takes time quadratic in this."""


def split_merges(lines: Iterable[str]) -> Merges:
    return [(left, right) for left, _, right in (line.partition(" ") for line in lines)]


def merges_by_score(origin: str, scores: Mapping[str, float]) -> Merges:
    """SentencePiece joins the neighbours that make the best token, so every split is a merge.

    `scores` has no control tokens, which text must never merge into.
    """
    if max(map(len, scores), default=0) > MAX_PIECE_LENGTH:
        raise LoadError(f"{origin} has a token of over {MAX_PIECE_LENGTH} letters")
    return [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=lambda token: -scores[token])
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]


def byte_level(origin: str, ids: dict[str, int], merges: Merges, rule: Rule) -> Tokenizer:
    tokenizer = _bpe(origin, ids, merges, ignore_merges=rule.ignore_merges)
    tokenizer.normalizer = rule.normalizer
    tokenizer.pre_tokenizer = rule.pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece(
    origin: str,
    ids: dict[str, int],
    merges: Merges,
    unknown: str | None,
    prefix: Prefix,
    *,
    collapse: bool = False,
) -> Tokenizer:
    """A character with no token is spelled in byte tokens or, failing those, as `unknown`."""
    options = {"unk_token": unknown} if unknown else {}
    tokenizer = _bpe(origin, ids, merges, byte_fallback=True, fuse_unk=True, **options)
    mark_spaces(tokenizer, prefix, collapse=collapse)
    unmarking = [decoders.Replace(MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix != "never":
        unmarking.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(unmarking)
    return tokenizer


def frame_prompts(
    tokenizer: Tokenizer, start: int | None, end: int | None, *, doubled: bool = False
) -> None:
    """Puts those of the two that there are around a raw prompt, or around a pair of texts.

    BERT has one end token between the two, and gives the second text a type of its own. RoBERTa has
    it `doubled`, and one type.
    """
    marks = [
        {"id": name, "ids": [index], "tokens": [tokenizer.id_to_token(index) or ""]}
        for name, index in (("start", start), ("end", end))
        if index is not None
    ]
    ends = ["end"] * (end is not None)
    single = [*["start"] * (start is not None), "$A", *ends]
    second = [*ends, "$B", *ends] if doubled else [f"{piece}:1" for piece in ("$B", *ends)]
    tokenizer.post_processor = TemplateProcessing(single, single + second, marks)


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """The library raises nothing narrower than `Exception`, and its panics are not even that."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise LoadError(f"{problem}: {error}") from None


def _bpe(origin: str, ids: dict[str, int], merges: Merges, **options: Any) -> Tokenizer:
    with refusing(f"{origin} has an invalid tokenizer"):
        return Tokenizer(BPE(ids, merges, **options))
