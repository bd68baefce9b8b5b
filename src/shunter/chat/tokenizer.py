"""A checkpoint's tokenizer, made fit for text of any length and from anyone."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from shunter.chat.pieces import TokenPieces
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import RequestError

# Special tokens are found before text is normalised. A mark inside a spelling therefore hides it,
# and a normaliser that removes the mark leaves the plain text. These are Unicode noncharacters.
_MARK = "\ufdd0\ufdef\ufdd1"
_MATCHED_LENGTH = 64
"""How much of a spelling earns it a mark. This bounds the nesting of the pattern."""

# The library needs about 200 bytes of memory per character, so long text is encoded in stretches.
# They end where a word does, and each is read after a little of the one before.
_STRETCH = 1 << 14
_OVERLAP = 64
_WORD_END = re.compile(r"(?<=[^\W_])[ \n，。]")
# Where no word ends for a whole stretch, BPE can be cut inside one: see `_restart_in_word`.
_WORD_OVERLAP = 1024
_WORD_PHASES = 32
_LOOSE_TOKENS = 8

MAX_UNBROKEN = 1 << 18
"""Characters in a row among which no cut is safe, such as white space. They are read at once."""


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self._dropped_from = vocabulary.dropped_from
        self.token_pieces = TokenPieces(self._tokenizer)
        self._special_starts = _first_characters(self.token_pieces.special.values())
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._swallows_space = any(token.lstrip or token.rstrip for token in added)

    @cached_property
    def size(self) -> int:
        return self._dropped_from or self._tokenizer.get_vocab_size()

    def escape(self, text: str) -> str:
        """Text in which `encode` finds no special token, whatever it spells."""
        return self._special_starts.sub(lambda start: start[0] + _MARK, text)

    def unescape(self, text: str) -> str:
        return text.replace(_MARK, "")

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        """With a `limit`, it stops once there must be more tokens than that.

        It then returns more than `limit` tokens, which are good only for counting.
        """
        tokens: list[int] = []
        previews: list[int] = []
        for stretch in self._stretches(text):
            if not isinstance(stretch, str):
                tokens += self._kept(stretch)
                previews = []
            elif limit is not None:
                # Read alone, a stretch differs only at its ends, so half its count is certain.
                # Counting its characters would not do: a normaliser can remove any number.
                trimmed = stretch.strip() if self._swallows_space else stretch
                preview = self._kept(self._encode_whole(trimmed))
                previews += preview[_LOOSE_TOKENS : len(preview) // 2]
            if limit is not None and len(tokens) + len(previews) > limit:
                return tokens + previews
        return tokens

    def encode_start(self, text: str, count: int) -> list[int]:
        """The text's first tokens: all of them, or else more than `count`."""
        tokens: list[int] = []
        for stretch in self._stretches(text):
            tokens += [] if isinstance(stretch, str) else self._kept(stretch)
            if len(tokens) > count:
                break
        return tokens

    def encode_plain(self, text: str) -> list[int]:
        return self.encode(self.escape(text))

    def with_special(self, spellings: Collection[str]) -> "Tokenizer":
        """A twin for encoding, in which these added tokens are special too, and so are escaped."""
        twin = self._twin(self._tokenizer.normalizer, spellings)
        return Tokenizer(replace(self._vocabulary, tokenizer=twin))

    @property
    def start_tokens(self) -> list[int]:
        return self.frame[0]

    def add_special_tokens(self, tokens: list[int]) -> list[int]:
        """Puts the tokenizer's own start and end tokens around a text's."""
        before, after = self.frame
        return before + tokens + after

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens)

    def count_dropped(self, text: str) -> int | None:
        """How many characters the vocabulary cannot spell. None if it never drops any."""
        if self._dropped_from is None:
            return None
        count = 0
        for start in range(0, len(text), _STRETCH):
            stretch = text[start : start + _STRETCH]
            (encoding,) = self._tokenizer.encode_batch([stretch], add_special_tokens=False)
            spans = zip(encoding.ids, encoding.offsets, strict=True)
            count += len(
                {i for id_, span in spans if id_ >= self._dropped_from for i in range(*span)}
            )
        return count

    def _kept(self, tokens: list[int]) -> list[int]:
        if self._dropped_from is None:
            return tokens
        return [token for token in tokens if token < self._dropped_from]

    def _encode_whole(self, text: str, tokenizer: tokenizers.Tokenizer | None = None) -> list[int]:
        tokenizer = tokenizer or self._reader_of(text)
        try:
            (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
        except TypeError:
            raise RequestError("The text is not Unicode: it has a lone surrogate") from None
        return list(encoding.ids)

    def _reader_of(self, text: str) -> tokenizers.Tokenizer:
        return self._unescaping if _MARK in text else self._tokenizer

    def _stretches(self, text: str) -> Iterator[list[int] | str]:
        """Tokens, in order. A stretch that has to wait for a later cut comes first as text."""
        tokenizer = self._reader_of(text)

        def encode(start: int, end: int) -> list[int]:
            return self._encode_whole(text[start:end], tokenizer)

        start = overlap_tokens = failed = 0
        cut, cuts_words = _STRETCH, isinstance(tokenizer.model, models.BPE)
        while cut < len(text):
            if cut - start > MAX_UNBROKEN:
                raise RequestError(
                    f"The text has over {MAX_UNBROKEN:,} characters in a row in which no word ends"
                )
            began = start
            if word_end := _WORD_END.search(text, cut, cut + _STRETCH):
                cut = word_end.start()
                overlap = encode(cut - _OVERLAP, cut)
                # Only cut where what follows leaves the tokens before it as they are.
                if encode(cut - _OVERLAP, cut + _OVERLAP)[: len(overlap)] == overlap:
                    yield encode(start, cut)[overlap_tokens:]
                    start, overlap_tokens = cut - _OVERLAP, len(overlap)
            elif (
                cuts_words
                and cut + _STRETCH < len(text)
                # How white space is split can depend on where it ends, however far off that is.
                and not text[cut - 1].isspace()
                # Each try reads from the start again, so the next waits until that has doubled.
                and cut - start >= 2 * (failed - start)
            ):
                tokens = encode(start, cut)[overlap_tokens:]
                if restart := _restart_in_word(encode, cut, tokens):
                    yield tokens[:-_LOOSE_TOKENS]
                    start, overlap_tokens = restart
                else:
                    failed = cut
            if start == began:
                yield text[cut - _STRETCH : cut]
            cut += _STRETCH
        yield encode(start, len(text))[overlap_tokens:]

    @cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        """A twin that removes marks."""
        steps = [normalizers.Replace(_MARK, ""), self._tokenizer.normalizer]
        twin = self._twin(normalizers.Sequence([step for step in steps if step is not None]))
        if isinstance(twin.model, models.Unigram):
            # Special tokens are among its pieces, and it would match them like any other.
            splits = [twin.pre_tokenizer, _before_last(self.token_pieces.special.values())]
            twin.pre_tokenizer = pre_tokenizers.Sequence([each for each in splits if each])
        return twin

    def _twin(
        self, normalizer: normalizers.Normalizer | None, special: Collection[str] = ()
    ) -> tokenizers.Tokenizer:
        """It shares the original's model, so it costs no memory."""
        original = self._tokenizer
        twin = tokenizers.Tokenizer(original.model)
        twin.normalizer = normalizer
        twin.pre_tokenizer = original.pre_tokenizer
        added = [token for _, token in sorted(original.get_added_tokens_decoder().items())]
        twin.add_tokens(
            [_matched_before_normalising(t, t.special or t.content in special) for t in added]
        )
        return twin

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that open a text, and those that close it."""
        encoding = self._tokenizer.encode("a", add_special_tokens=True)
        text = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (
            (encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]) if text else (encoding.ids, [])
        )


def _restart_in_word(
    encode: Callable[[int, int], list[int]], cut: int, tokens: list[int]
) -> tuple[int, int] | None:
    """Where to read on from, and how many tokens to skip, after all but the loose ends of `tokens`.

    Tokens are BPE's reading of a text exactly if each neighbouring pair is its reading of that
    pair. So two readings can be joined wherever they agree. In a word that repeats itself, they
    agree only if the second starts in step with the first.
    """
    ending = tokens[-2 * _LOOSE_TOKENS :]
    for start in range(cut - _WORD_OVERLAP, cut - _WORD_OVERLAP + _WORD_PHASES):
        overlap = encode(start, cut)
        if len(overlap) > len(ending) == 2 * _LOOSE_TOKENS and overlap[-len(ending) :] == ending:
            settled = overlap[:-_LOOSE_TOKENS]
            if encode(start, cut + _WORD_OVERLAP)[: len(settled)] == settled:
                return start, len(settled)
    return None


def _first_characters(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of every spelling, even where two overlap."""
    rests = _by_first(spelling[:_MATCHED_LENGTH] for spelling in spellings if len(spelling) > 1)
    options = [f"{re.escape(first)}(?={_any_of(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(options) or "(?!)")


def _before_last(spellings: Iterable[str]) -> pre_tokenizers.PreTokenizer:
    """Splits a word before the last character of each spelling, as SentencePiece does at a `>`."""
    ends = (f"(?<={re.escape(each[:-1])}){re.escape(each[-1])}" for each in spellings if each[1:])
    return pre_tokenizers.Split(Regex("|".join(ends) or "(?!)"), "merged_with_next")


def _any_of(spellings: list[str]) -> str:
    """A pattern shaped as a trie, since Gemma has thousands of special tokens that begin alike."""
    if "" in spellings:
        return ""
    options = [re.escape(first) + _any_of(rest) for first, rest in _by_first(spellings).items()]
    return f"(?:{'|'.join(options)})"


def _by_first(spellings: Iterable[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for spelling in spellings:
        rests[spelling[0]].append(spelling[1:])
    return rests


def _matched_before_normalising(token: AddedToken, special: bool) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized and not special,
        special=special,
    )
