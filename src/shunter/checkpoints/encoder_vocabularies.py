"""Builds the two kinds of tokenizer that encoders have, from the parts that GGUF files store."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from shunter.checkpoints.bpe import refusing
from shunter.checkpoints.metaspace import MARK


def word_pieces(ids: dict[str, int], unknown: str, lowercase: bool, plain: bool) -> Tokenizer:
    """BERT's. A `plain` one strips accents."""
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=plain)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram(
    origin: str, scored: Sequence[tuple[str, float]], unknown: int, charsmap: bytes
) -> Tokenizer:
    """SentencePiece's, as XLM-RoBERTa has it."""
    with refusing(f"{origin} has an invalid tokenizer"):
        tokenizer = Tokenizer(models.Unigram(list(scored), unknown))
        if charsmap:
            tokenizer.normalizer = normalizers.Precompiled(charsmap)
    mark_words(tokenizer)
    tokenizer.decoder = decoders.Metaspace(MARK)
    return tokenizer


def mark_words(tokenizer: Tokenizer) -> None:
    """A run of white space counts as one space, and as none at the end of a text."""
    words = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(MARK)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(words))
