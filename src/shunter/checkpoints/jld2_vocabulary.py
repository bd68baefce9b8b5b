"""julia-slm's two tokenizers, byte-level BPE and characters. Both drop what they cannot spell."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shunter.checkpoints.documents import read_text
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.errors import LoadError

MAX_ID = 1 << 24

_UNKNOWN = "<unknown>"


def count_tokens(folder: Path) -> int:
    return max(_read_ids(folder)[0].values()) + 1


def read_vocabulary(folder: Path, rows: int | None = None) -> Vocabulary:
    """`rows` is the size of the embedding, which wins if the two disagree."""
    ids, characters = _read_ids(folder)
    size = max(ids.values()) + 1
    merges = _read_merges(folder / "merges.txt")
    # The library would drop an unknown symbol before merging, so that its neighbours could merge.
    # The original drops it afterwards. Spare ids keep it in place until then.
    symbols = {_UNKNOWN} if characters else set(pre_tokenizers.ByteLevel.alphabet())
    symbols.update(symbol for left, right in merges for symbol in (left, right, left + right))
    spare = enumerate(sorted(symbols - ids.keys()), start=max(size, rows or 0))
    ids |= {symbol: index for index, symbol in spare}

    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=_UNKNOWN if characters else None))
    if characters:
        tokenizer.decoder = decoders.Fuse()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    return Vocabulary(tokenizer, dropped_from=rows or size)


def _read_ids(folder: Path) -> tuple[dict[str, int], bool]:
    """Each token's id, and whether the tokens are characters."""
    path = folder / "vocab.json"
    try:
        entries = json.loads(read_text(path))
        json.dumps(entries, ensure_ascii=False).encode()  # Fails on a lone surrogate.
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from None
    if isinstance(entries, list) and not (folder / "merges.txt").exists():
        single = all(isinstance(entry, str) and len(entry) == 1 for entry in entries)
        if not (entries and single and len(set(entries)) == len(entries)):
            raise LoadError(f"{path} must list distinct single characters")
        return {character: index for index, character in enumerate(entries)}, True
    numbered = isinstance(entries, dict) and all(
        type(index) is int and 0 <= index < MAX_ID for index in entries.values()
    )
    if not (entries and numbered):
        raise LoadError(f"{path} must map tokens to ids from 0 to {MAX_ID - 1:,}")
    return entries, False


def _read_merges(path: Path) -> list[tuple[str, str]]:
    lines = read_text(path).split("\n") if path.exists() else [""]
    if lines[0].startswith("#"):
        del lines[0]
    pairs = ((fields[0], fields[1]) for line in lines if len(fields := line.split()) == 2)
    return list(dict.fromkeys(pairs))
