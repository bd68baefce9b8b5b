"""Holds our tokenizers to llama.cpp's vocabularies, and to its rule for each pre-tokenizer."""

import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from unicodedata import is_normalized

import sentencepiece
import transformers
from gguf import TokenType
from sentencepiece import sentencepiece_model_pb2

from shunter.chat import Detokenizer, Tokenizer
from shunter.checkpoints import Config, open_vocabulary
from shunter.checkpoints.gguf_file import read_gguf
from shunter.checkpoints.gguf_vocabulary import MARKED_SPACES
from shunter.checkpoints.pre_tokenizers import RULES, TO_BYTES
from shunter.errors import LoadError
from tests.checkpoints.gguf_files import write_gguf

Encode = Callable[[str], list[int]]

ENCODER_MODELS = ("bert", "t5")
AUTHORS_CLASSES = {
    "aquila": "GPT2Tokenizer",
    "gpt-neox": "GPTNeoXTokenizer",
    "qwen35": "Qwen3_5Tokenizer",
}
"""For the vocabularies on which llama.cpp is not the last word."""

PROBES = (
    "I'LL say don't, camelCase HTTPx",
    "1234567 in 3.14, 12345x ٣٤٥٦",
    "a  b   1\t\tc \n\n  d       e  ",
    "x;\r\n\r\ny.\n\n/z a/b\n",
    "(f) $x+=1 `q` ~|^ _id.get",
    "naïve Ωμέγα мир ü",
    "日本語のカナ。中文、abc한국 어",
    "हिन्दी ไทย 👩‍🚀 “q”",
)
"""No normaliser changes these, so they show only how text is split."""
DEPARTURES = {
    "falcon": "its authors split off numerals after bytes have become letters",
    "falcon3": "llama.cpp uses Llama 3's rule, and its authors one like Falcon's",
    "pixtral": "llama.cpp uses Llama 3's rule, and its authors Tekken's",
    "laguna": "its authors split only before a run of line breaks",
    "deepseek-llm": "its authors split off single digits",
    "afmoe": "llama.cpp leaves a number joined to the text before it",
    "superbpe": "llama.cpp groups only ASCII digits",
    **dict.fromkeys(
        (
            *("tekken", "gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2", "kimi-k2"),
            *("youtu", "tiny_aya", "cohere2moe"),
        ),
        "llama.cpp approximates the classes of letters and marks",
    ),
}


def report(tree: Path, llama_tokenize: Path | None = None) -> bool:
    verdicts: Counter[str] = Counter()
    for path in sorted(tree.glob("models/ggml-vocab-*.gguf")):
        name = path.stem.removeprefix("ggml-vocab-")
        verdict, detail = _check_vocabulary(name, path, llama_tokenize)
        verdicts[verdict] += 1
        print(f"{name:16}{verdict}: {detail}")
    _print_counts("vocabularies", verdicts)

    source = (tree / "src" / "llama-vocab.cpp").read_text()
    names = set(re.findall(r'tokenizer_pre == "([^"]+)"', source)) - {"default"}
    refused = names - {*RULES, *MARKED_SPACES}
    print(f"\n{len(names) - len(refused)} of {len(names)} pre-tokenizer names load.")
    print("Refused:", ", ".join(sorted(refused)))
    rules = _check_rules(sorted(names & RULES.keys()), llama_tokenize) if llama_tokenize else {}
    return bool(verdicts) and "FAILS" not in {*verdicts, *rules}


def _check_vocabulary(name: str, path: Path, llama_tokenize: Path | None) -> tuple[str, str]:
    keys = read_gguf(path).metadata.under("tokenizer.ggml")
    try:
        ours = Tokenizer(open_vocabulary(path))
    except LoadError as error:
        return "FAILS", str(error)

    inputs, outputs = Path(f"{path}.inp"), Path(f"{path}.out")
    texts = _texts(inputs if inputs.exists() else path.with_name("ggml-vocab-gpt-2.gguf.inp"))
    authors = _authors(name, keys)
    if outputs.exists():
        source = "the expected ids"
        expected = [list(map(int, line.split())) for line in outputs.read_text().splitlines()]
    elif llama_tokenize:
        source = "llama-tokenize"
        expected = [_llama_ids(llama_tokenize, path, text) for text in texts]
    elif authors:
        source, expected = authors[0], list(map(authors[1], texts))
    else:
        return "FAILS", "it has no expected ids, so pass --llama-tokenize"

    differing = [t for t, ids in zip(texts, expected, strict=True) if ours.encode(t) != ids]
    detail = f"{len(texts) - len(differing)} of {len(texts)} texts equal {source}"
    if wrong := [t for t in differing if not authors or ours.encode(t) != authors[1](t)]:
        return "FAILS", f"{detail}, but not {wrong[0]!a}"
    # An encoder's normaliser loses case or spaces, and its tokens are never streamed.
    if keys.text("model") not in ENCODER_MODELS and (fault := _fault_in_use(ours, texts)):
        return "FAILS", fault
    if differing and authors:
        others = f"the others, such as {differing[0][:20]!a}, equal {authors[0]}"
        return "differs as its authors' does", f"{detail}; {others}"
    return "matches", detail


def _texts(path: Path) -> list[str]:
    separator = "\n__ggml_vocab_test__\n"
    return path.read_bytes().decode().removesuffix(separator).split(separator)


def _authors(name: str, keys: Config) -> tuple[str, Encode] | None:
    """The code that the authors' tokenizer runs on, given the file's vocabulary."""
    tokens, kinds = keys.list_of(str, "tokens"), keys.list_of(int, "token_type")
    if keys.text("model") == "t5":
        charsmap = bytes(keys.list_of(int, "precompiled_charsmap"))
        return _sentencepiece(keys, kinds, normalizer_spec={"precompiled_charsmap": charsmap})
    if keys.text("model") == "llama":
        # The library wants exactly one unknown token, and converters are careless with the kind.
        unknown = TokenType.UNKNOWN
        kinds = [unknown, *(TokenType.CONTROL if kind == unknown else kind for kind in kinds[1:])]
        return _sentencepiece(
            keys,
            kinds,
            trainer_spec={"model_type": "BPE", "byte_fallback": True},
            normalizer_spec={"remove_extra_whitespaces": False},
        )
    if name not in AUTHORS_CLASSES:
        return None
    theirs = getattr(transformers, AUTHORS_CLASSES[name])(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in keys.list_of(str, "merges")],
    )
    theirs.add_tokens([t for i, t in enumerate(tokens) if kinds[i] == TokenType.USER_DEFINED])
    return AUTHORS_CLASSES[name], lambda text: theirs.encode(text, add_special_tokens=False)


def _sentencepiece(keys: Config, kinds: Sequence[int], **specs: object) -> tuple[str, Encode]:
    model = sentencepiece_model_pb2.ModelProto(**specs)
    pieces = zip(keys.list_of(str, "tokens"), keys.list_of(float, "scores"), kinds, strict=True)
    for token, score, kind in pieces:
        model.pieces.add(piece=token, score=score, type=kind)
    library = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    return "the sentencepiece library", library.encode


def _fault_in_use(ours: Tokenizer, texts: Sequence[str]) -> str | None:
    """Streamed tokens must spell their text, and a special token's spelling must stay text."""
    special = ours.token_pieces.special
    normal = [text for text in texts if is_normalized("NFC", text)]
    for text in [*normal, *(f"a{spelling}b" for spelling in special.values())]:
        tokens = ours.encode_plain(text)
        detokenizer = Detokenizer(ours.token_pieces, opens_text=True)
        if (streamed := "".join(map(detokenizer.push, tokens)) + detokenizer.flush()) != text:
            return f"{text!a} is streamed as {streamed!a}"
    return None


def _check_rules(names: Sequence[str], llama_tokenize: Path) -> Counter[str]:
    """Every run of a probe's bytes is a token, so each piece of a split text is one token."""
    probes = [TO_BYTES.pre_tokenize_str(probe)[0][0] for probe in PROBES]
    runs = {p[i:j] for p in probes for j in range(len(p) + 1) for i in range(j)}
    tokens = sorted(runs | set(TO_BYTES.alphabet()), key=lambda token: (len(token), token))
    keys = {
        "model": "gpt2",
        "tokens": [*tokens, "<s>"],
        "token_type": [1] * len(tokens) + [3],
        "merges": [f"{t[:cut]} {t[cut:]}" for t in tokens for cut in range(1, len(t))],
    }
    text = "<s>".join(PROBES)
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            metadata = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"pre": name}).items()}
            path = write_gguf(Path(folder, "probe.gguf"), "llama", metadata)
            ours = Tokenizer(open_vocabulary(path))
            try:
                theirs = _llama_ids(llama_tokenize, path, text)
            except subprocess.CalledProcessError as error:
                if "unknown pre-tokenizer" not in error.stderr:
                    raise
                verdicts["is newer than this llama-tokenize"] += 1
                continue
            verdict = "matches"
            if (ids := ours.encode(text)) != theirs:
                verdict = "differs for a known reason" if name in DEPARTURES else "FAILS"
                pieces = [ours.token_pieces.label(token) for token in ids if token not in theirs]
                print(
                    f"{name:16}{verdict}: {DEPARTURES.get(name, 'no reason')}. Ours: {pieces[:6]}"
                )
            verdicts[verdict] += 1
    _print_counts("byte-level rules", verdicts)
    return verdicts


def _llama_ids(llama_tokenize: Path, path: Path, text: str) -> list[int]:
    command = [llama_tokenize, "-m", path, "--ids", "--no-bos", "--no-escape", "--stdin"]
    result = subprocess.run(
        command, input=text, capture_output=True, check=True, encoding="utf-8", errors="replace"
    )
    return list(json.loads(result.stdout))


def _print_counts(what: str, verdicts: Counter[str]) -> None:
    counts = "; ".join(f"{verdict}: {count}" for verdict, count in verdicts.most_common())
    print(f"{verdicts.total()} {what}. {counts}")
