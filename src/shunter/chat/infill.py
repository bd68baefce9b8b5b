"""Prompts that ask a code model for the text between a prefix and a suffix."""

from collections.abc import Sequence
from typing import NamedTuple

from shunter.chat.inputs import Snippet
from shunter.chat.tokenizer import Tokenizer
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import RequestError


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    """None where the answer simply continues the prefix."""
    suffix_first: bool = False

    @property
    def spellings(self) -> set[str]:
        return set(filter(None, (self.prefix, self.suffix, self.middle)))


_PUBLISHED = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    Markers("<PRE>", "<SUF>", "<MID>"),
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Markers("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    Markers("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
    Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),  # Seed-Coder
)
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>")
_FILE = ("<|file_sep|>",)
_OTHER_ENDS = (
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|file_separator|>", "<file_sep>", "<repo_name>"),
    *("<filename>", "▁<EOT>", "<EOT>", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
)
"""A middle ends as a file does, and an instruct model's settings name only the end of a turn."""

# These are llama-server's words, so that an editor's requests make the same prompts.
_REPOSITORY_NAME, _FILE_NAME, _SNIPPET_HEADING = "myproject", "filename", "\n\n--- snippet ---\n\n"
_PREFIX_SHARE = 3 / 4
_ANCHOR = "☺"
"""Takes the space that SentencePiece puts in front of a text, and merges with nothing."""


class Fitted(NamedTuple):
    tokens: list[int]
    dropped: int


class Infiller:
    """Code is plain text, whichever token it spells. Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        """Raises `RequestError` for a vocabulary without the markers."""
        markers, named = _find_markers(vocabulary), vocabulary.infill_tokens
        repository, file = (*_REPOSITORY, named.get("rep")), (*_FILE, named.get("sep"))
        reserved = _ids(
            vocabulary, *markers.spellings, *repository, *file, *_OTHER_ENDS, named.get("pad")
        )

        def first(*spellings: str | None) -> list[int]:
            """Empty if the vocabulary has none of them."""
            return [*_ids(vocabulary, *spellings).values()][:1]

        self._prefix, self._suffix = first(markers.prefix), first(markers.suffix)
        self._middle, self._suffix_first = first(markers.middle), markers.suffix_first
        self._repository, self._file = first(*repository), first(*file)
        self.stop_tokens = frozenset(reserved.values())
        # Qwen and DeepSeek do not call their markers special.
        self._tokenizer = tokenizer.with_special(reserved)
        self._adds_space = tokenizer.token_pieces[self._encode("a")[0]].startswith(b" ")

    def alone(self, prefix: str | list[int], suffix: str, limit: int | None) -> list[int]:
        """One file, as the models' authors give it. `limit` is that of `Tokenizer.encode`."""
        before = self._encode(prefix, limit) if isinstance(prefix, str) else prefix
        return self._arrange(before, self._continuation(suffix, limit))

    def among(self, snippets: Sequence[Snippet], prefix: str, suffix: str, room: int) -> Fitted:
        """After pieces of other files, in `room` tokens if the markers leave any.

        The first snippets go first, and then the code that is furthest from the middle.
        """
        before, after = self._encode(prefix), self._continuation(suffix)
        parts = [self._snippet(snippet) for snippet in snippets]
        opening = self._heading(self._repository, _REPOSITORY_NAME)
        heading = self._heading(self._file, _FILE_NAME)
        room = max(0, room - len(opening + heading + self._arrange([], [])))
        whole = size = len(before) + len(after) + sum(map(len, parts))
        while parts and size > room:
            size -= len(parts.pop(0))
        if size > room:
            kept = min(len(before), max(int(room * _PREFIX_SHARE), room - len(after)))
            before, after, size = before[len(before) - kept :], after[: room - kept], room
        context = [token for part in parts for token in part]
        return Fitted(opening + context + heading + self._arrange(before, after), whole - size)

    def _arrange(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before, after = self._prefix + prefix, self._suffix + suffix
        return (after + before if self._suffix_first else before + after) + self._middle

    def _snippet(self, snippet: Snippet) -> list[int]:
        heading = self._heading(self._file, snippet.filename)
        return (heading or self._continuation(_SNIPPET_HEADING)) + self._continuation(snippet.text)

    def _heading(self, marker: list[int], name: str) -> list[int]:
        return marker and marker + self._continuation(f"{name}\n")

    def _continuation(self, text: str, limit: int | None = None) -> list[int]:
        anchor = _ANCHOR * self._adds_space
        return self._encode(anchor + text, limit)[len(self._encode(anchor)) :]

    def _encode(self, text: str, limit: int | None = None) -> list[int]:
        return self._tokenizer.encode(self._tokenizer.escape(text), limit=limit)


def _find_markers(vocabulary: Vocabulary) -> Markers:
    """A published spelling comes before a file's own keys, which do not tell the order."""
    for markers in _PUBLISHED:
        if _ids(vocabulary, *markers.spellings).keys() == markers.spellings:
            return markers
    match vocabulary.infill_tokens:
        case {"pre": prefix, "suf": suffix, "mid": middle}:
            return Markers(prefix, suffix, middle)
    raise RequestError(
        "This model cannot fill in the middle: its vocabulary has no tokens for that, such as "
        "<|fim_prefix|>. Use a code model, such as Qwen2.5-Coder",
        param="suffix",
        code="unsupported_parameter",
    )


def _ids(vocabulary: Vocabulary, *spellings: str | None) -> dict[str, int]:
    """Of those that are tokens."""
    ids = {each: vocabulary.tokenizer.token_to_id(each) for each in spellings if each}
    return {spelling: id_ for spelling, id_ in ids.items() if id_ is not None}
