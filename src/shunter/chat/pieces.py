"""The bytes that each token stands for."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, bytes]:
    """GPT-2's table: printable bytes are themselves, and the others count up from U+0100."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): bytes([byte]) for byte in printable} | {
        chr(256 + i): bytes([byte]) for i, byte in enumerate(others)
    }


_ALPHABET = _byte_level_alphabet()


class TokenPieces(dict[int, bytes]):
    """A token's bytes in the middle of a text, worked out when first needed.

    A model's head can be wider than its vocabulary. The spare ids spell nothing.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special = {id_: token.content for id_, token in self._added.items() if token.special}
        self.added = {token.content: id_ for id_, token in self._added.items()}
        decode = tokenizer.decoder.decode if tokenizer.decoder else "".join
        self._byte_level = "\n" in decode(["a", "Ċ", "a"])
        self._byte_fallback = "\n" in decode(["a", "<0x0A>", "a"])

    def __missing__(self, token: int) -> bytes:
        spelling = self[token] = self._spell(token)
        return spelling

    def opening(self, token: int) -> bytes:
        """Its bytes at the start of a text, where SentencePiece drops the space that it added."""
        spelling = self[token]
        spaces = len(spelling) - len(spelling.lstrip(b" "))
        if spaces and not self._decode(token).startswith(" " * spaces):
            return spelling[1:]
        return spelling

    def label(self, token: int) -> str:
        """Its name in log-probabilities. Part of a character is escaped, as OpenAI does."""
        try:
            return self[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])

    def entry(self, token: int) -> str:
        """Its name in the vocabulary."""
        return self._tokenizer.id_to_token(token) or ""

    def _spell(self, token: int) -> bytes:
        entry = self.entry(token)
        if token in self.special or not entry:
            return entry.encode()
        if self._byte_level:
            if token in self._added:
                return entry.encode()
            return b"".join(_ALPHABET.get(symbol) or symbol.encode() for symbol in entry)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(entry)):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token specially, so see what a second one adds.
        return self._decode(token, token).removeprefix(self._decode(token)).encode()

    def _decode(self, *tokens: int) -> str:
        return self._tokenizer.decode(list(tokens), False)
