"""Texts per second through `/v1/embeddings`, against llama-server and ONNX Runtime.

    python -m benchmarks.embeddings FILE.gguf --llama-server PATH
    python -m benchmarks.embeddings FOLDER --onnx MODEL.onnx [--quantization int8]

The texts are runs of 4 to 180 words from the manual, most of them short. The servers get them over
HTTP, 100 to a request. ONNX Runtime gets them in this process, sorted by length so that its batches
have little padding, and in whichever size of batch it is fastest with.
"""

import base64
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks import harness
from shunter.checkpoints import open_vocabulary

THREADS, REQUEST_TEXTS, MOST_TOKENS = 2, 100, 256

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int, tokenizer: Tokenizer) -> list[str]:
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words = [word for page in pages for word in page.read_text().split() if word.isalpha()]
    generator, texts = random.Random(0), []
    while len(texts) < count:
        length = round(4 * 45 ** generator.random())
        start = generator.randrange(len(words) - length)
        if len(tokenizer.encode(text := " ".join(words[start : start + length]))) <= MOST_TOKENS:
            texts.append(text)
    return texts


def served(server: harness.Server, texts: list[str]) -> np.ndarray:
    vectors = []
    for start in range(0, len(texts), REQUEST_TEXTS):
        body = {"input": texts[start : start + REQUEST_TEXTS], "encoding_format": "base64"}
        if (answer := server.post("/v1/embeddings", body)).status != 200:
            sys.exit(answer.text)
        encoded = (entry["embedding"] for entry in answer.json["data"])
        vectors += [np.frombuffer(base64.b64decode(each), np.float32) for each in encoded]
    return np.array(vectors)


def onnx_runtime(path: str, tokenizer: Tokenizer, sample: list[str]) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options)

    def embed(size: int, texts: list[str]) -> np.ndarray:
        encoded = [each.ids for each in tokenizer.encode_batch(texts)]
        order, vectors = sorted(range(len(texts)), key=lambda i: len(encoded[i])), {}
        for start in range(0, len(texts), size):
            batch = order[start : start + size]
            lengths = np.array([len(encoded[i]) for i in batch])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([encoded[i] for i in batch])
            feed = {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids * 0}
            rows = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
            sums = np.einsum("bt,btc->bc", mask.astype(np.float32), rows[0])
            vectors.update(zip(batch, sums / np.linalg.norm(sums, axis=1)[:, None], strict=True))
        return np.array([vectors[i] for i in range(len(texts))])

    # In the sample as in the whole, neighbours are of nearly one length.
    size = min((1, 4, 16, 32), key=lambda size: harness.timed(embed, size, sample)[0])
    print(f"ONNX Runtime {onnxruntime.__version__} is fastest with batches of {size}")
    return partial(embed, size)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server")
    parser.add_argument("--onnx", help="the same model, which must pool by the mean")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    tokenizer = open_vocabulary(given.model).tokenizer
    texts = mixed_texts(given.texts, tokenizer)
    print(f"{len(texts)} texts, {sum(map(len, tokenizer.encode_batch(texts))):,} tokens")

    with ExitStack() as running:
        sides: dict[str, Embed] = {}
        if given.llama_server:
            flags = "--embeddings", "-t", THREADS, "-np", 16, "-c", 4096, "-b", 256, "-ub", 256
            peer = harness.start(given.llama_server, "-m", given.model, *flags, "--cache-ram", 0)
            sides["llama-server"] = partial(served, running.enter_context(peer))
        if given.onnx:
            middle = sorted(texts, key=len)[len(texts) // 2 :][:64]
            sides["ONNX Runtime"] = onnx_runtime(given.onnx, tokenizer, middle)
        ours = harness.serve(given.model, "-t", THREADS, "--quantization", given.quantization)
        sides["Shunter"] = partial(served, running.enter_context(ours))

        vectors = {name: embed(texts[:20]) for name, embed in sides.items()}
        for name in list(sides)[:-1]:
            cosines = (vectors[name] * vectors["Shunter"]).sum(1)
            cosines /= np.linalg.norm(vectors["Shunter"], axis=1)
            print(f"Least cosine with {name}'s vectors: {cosines.min():.6f}")

        def rate(embed: Embed, _: int) -> float:
            return len(texts) / harness.timed(embed, texts)[0]

        rates = {name: partial(rate, embed) for name, embed in sides.items()}
        harness.print_ratios(harness.take_turns(rates, given.rounds), "texts/s")


if __name__ == "__main__":
    main()
