"""Ways to damage a valid input."""

import re
from random import Random

_EDGES = (0, 1, 2, 127, 255, 2**15, 2**16 - 1, 2**24, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1)
_JSON_SCALAR = re.compile(rb'"(?:[^"\\]|\\.)*"|-?\d[\d.]*|true|false|null')
_JSON_VALUES = (
    *(b"%d" % edge for edge in _EDGES),
    *(b"-1", b"0.5", b"1e999", b"NaN", b"9" * 5000, b"true", b"null", b"[]", b"{}", b"[[0]]"),
    *(b'""', b'"\\ud800"', b'"\\u0000"', b'"%b"' % (b"a " * 5000), b"[" * 3000 + b"]" * 3000),
)


def mutate(original: bytes, rng: Random, reach: int | None = None) -> bytes:
    """Makes a few changes within the first `reach` bytes."""
    data = bytearray(original)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at = rng.randrange(min(len(data), reach or len(data)) + 1)
        piece = data[at : at + rng.randint(1, 64)]
        match rng.randrange(7):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1 | 2:
                width = rng.choice((1, 2, 4, 8))
                edge = rng.choice(_EDGES) % 256**width
                data[at : at + width] = edge.to_bytes(width, rng.choice(("little", "big")))
            case 3:
                del data[at : at + len(piece) if rng.random() < 0.8 else None]
            case 4:
                data[at:at] = piece * rng.choice((1, 2, 2000))
            case _:
                if scalar := _JSON_SCALAR.search(data, at):
                    data[scalar.start() : scalar.end()] = rng.choice(_JSON_VALUES)
    return bytes(data)
