"""What n-gram speculation gains or costs while experts are streamed.

    python -m benchmarks.streaming.speculation MODEL [--cache-mb N]

The model needs real weights. Guesses are mostly right in the copy, and mostly wrong in the prose.
"""

from contextlib import closing
from pathlib import Path

from benchmarks import harness
from benchmarks.speculation import compare
from benchmarks.streaming.overlap import OPENINGS
from shunter import runtime
from shunter.engine import Request
from shunter.sampling import Sampling
from shunter.settings import BackendChoice, Settings, Speculation, Streaming


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--cache-mb", type=int, default=174)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    options = parser.parse_args()
    streaming = Streaming(True, options.cache_mb)
    plain, guessing = (
        runtime.start(
            Settings(
                options.model, backend=BackendChoice.CPU, speculative=mode, streaming=streaming
            )
        )
        for mode in (Speculation.OFF, Speculation.NGRAM)
    )
    tokenizer = plain.checkpoint.vocabulary().tokenizer
    code = Path(__file__).read_text()
    passages = (code[start : start + 400] for start in (0, 400, 800))
    copies = [f"{each}\n\nThe same again:\n\n{each[:40]}" for each in passages]
    with closing(plain.engine), closing(guessing.engine):
        for name, texts, heat in ("copy", copies, 0), ("prose", OPENINGS[::2], 1):
            sampling = Sampling(temperature=heat, logprobs=1)
            asked = [
                Request(tokenizer.encode(text).ids, options.tokens, sampling) for text in texts
            ]
            print(f"{name}: {compare(plain, guessing, asked)}", flush=True)


if __name__ == "__main__":
    main()
