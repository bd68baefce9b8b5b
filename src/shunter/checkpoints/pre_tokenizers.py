"""How each byte-level BPE tokenizer splits text, under llama.cpp's names for the rules.

Where llama.cpp only approximates a model's own tokenizer, the rule here is the model's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Regex
from tokenizers.normalizers import NFC, NFKC, Normalizer
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Punctuation, Split
from tokenizers.pre_tokenizers import Sequence as Chain


@dataclass(frozen=True, slots=True)
class Rule:
    """What a vocabulary and its merges leave unsaid."""

    steps: tuple[str | PreTokenizer, ...]
    """Each in turn splits the text into the pieces that merges stay within.

    A pattern isolates its matches. `TO_BYTES` comes last unless it is listed.
    """
    normalizer: Normalizer | None = None
    ignore_merges: bool = False
    """A piece that is a token is taken as it is, whatever the merges would make of it."""
    add_bos: bool = False
    """Prompts get the start token unless the file says otherwise."""

    @property
    def pre_tokenizer(self) -> PreTokenizer:
        steps = self.steps if TO_BYTES in self.steps else (*self.steps, TO_BYTES)
        return Chain([Split(Regex(s), "isolated") if isinstance(s, str) else s for s in steps])


TO_BYTES = ByteLevel(add_prefix_space=False, use_regex=False)

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = rf"\s*[\r\n]+|{_BLANKS}"
_REST = rf"{_SYMBOLS}[\r\n]*|{_SPACES}"
_REST_WITH_SLASH = rf"{_SYMBOLS}[\r\n/]*|{_SPACES}"


def _cased_word(only: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return f"(?:{_LEAD}{upper}*{lower}+|{_LEAD}{upper}+{lower}*)"


def _thousands(end: str = r"(?!\d)") -> str:
    """Threes, counted from the right. Only the first group looks ahead, which keeps it linear."""
    return rf"(?<!\d)\d{{1,3}}(?=(?:\d{{3}})*{end})|\G(?<=\d)\d{{3}}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_BLANKS}"
_GPT4 = f"{_WORD}|{_DIGITS}|{_REST}"
_GPT4O = f"{_cased_word()}{_SUFFIX}?|{_DIGITS}|{_REST_WITH_SLASH}"
_TEKKEN = f"{_cased_word()}|{_DIGIT}|{_REST_WITH_SLASH}"
_QWEN2 = f"{_WORD}|{_DIGIT}|{_REST}"
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_NOT_HAN = r"&&[^\p{Han}]"
_KIMI = rf"\p{{Han}}+|{_cased_word(_NOT_HAN)}{_SUFFIX}?|{_DIGITS}|{_REST}"
_JAIS2_BLANKS = "|".join(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 1, -1))
_JAIS2 = rf"{_WORD}|{_DIGITS}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_JAIS2_BLANKS}|\s{{1,2}}(?!\S)|\s"
_EXAONE_MOE = (
    rf"{_SUFFIX}|{_LEAD}\p{{L}}\p{{M}}*(?: ?\p{{L}}\p{{M}}*)*|{_DIGIT}|{_SYMBOLS}[\r\n/]?|{_SPACES}"
)
_BLOOM = r" ?[^\s(|).,!?…。，、।۔،]+"
_FALCON = (Punctuation("contiguous"), _GPT2, TO_BYTES)
_LINE_STARTS = Split(Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next")

_ASCII_PUNCTUATION = r"!-/:-@\[-`{-~"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_WORD = (
    rf"[{_ASCII_PUNCTUATION}][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    r"| ?[\p{P}\p{S}]+"
)
_DEEPSEEK3 = rf"{_DEEPSEEK_WORD}[\r\n]*|{_SPACES}"
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# The authors list the letters that have a case, but for these.
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]+"
)
_DEEPSEEK_PUNCTUATION = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_YOUTU_SCRIPTS = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|"
    + _HAN_AND_KANA
)
_AFMOE_SCRIPTS = (
    r"[\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff65-\uff9f]+"
    r"|[\u0e00-\u0e7f]+|[\u0e80-\u0eff]+|[\u1780-\u17ff]+"
    r"|[\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f]+|[\u1100-\u11ff\uac00-\ud7af]+"
)

_TABLE = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling": Rule((_GPT2,)),
    "roberta-bpe": Rule((_GPT2,)),
    "mpt olmo modern-bert": Rule((_GPT2,), NFC()),
    "starcoder refact smollm codeshell minerva-7b mellum2": Rule((_DIGIT, _GPT2)),
    "command-r": Rule((_DIGIT, _GPT2), NFC()),
    "exaone": Rule((_DIGIT, _GPT2), NFKC()),
    "llama-bpe llama3 llama-v3 lfm2 midm-2.0": Rule((_GPT4,), ignore_merges=True, add_bos=True),
    "smaug-bpe chatglm-bpe glm4 glm5": Rule((_GPT4,), ignore_merges=True),
    "dbrx": Rule((_GPT4,)),
    "minicpm5": Rule((_DIGITS, _GPT4), ignore_merges=True),
    "jais-2": Rule((_JAIS2,)),
    "qwen2 deepseek-r1-qwen f2llmv2 bailingmoe2": Rule((_QWEN2,), NFC()),
    "qwen35": Rule((_QWEN35,), NFC()),
    "stablelm2 hunyuan solar-open kormo megrez grok-2": Rule((_QWEN2,)),
    "bailingmoe llada-moe": Rule((_QWEN2,)),
    "laguna": Rule((_LINE_STARTS, _QWEN2)),
    "ufakzeka": Rule((rf"{_LEAD}\p{{L}}+|{_DIGIT}|{_REST}",)),
    "seed-coder": Rule((rf"{_WORD}|{_DIGIT}|{_SYMBOLS}|{_SPACES}",), NFC()),
    "exaone-moe": Rule((_EXAONE_MOE,)),
    "gpt-4o llama4": Rule((_GPT4O,), ignore_merges=True),
    "kanana2 talkie": Rule((_GPT4O,)),
    "minimax-m2": Rule((_GPT4O,), NFC()),
    "tiny_aya cohere2moe": Rule((_thousands(r"\b"), _GPT4O)),
    "tekken pixtral": Rule((_TEKKEN,), ignore_merges=True, add_bos=True),
    "kimi-k2": Rule((_KIMI,), ignore_merges=True),
    "youtu": Rule(
        (_YOUTU_SCRIPTS, f"{_cased_word()}{_SUFFIX}?|{_DIGIT}|{_REST_WITH_SLASH}"),
        ignore_merges=True,
    ),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-llm": Rule(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_SCRIPTS, _DIGIT)
    ),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Rule((_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "spark2_5": Rule((_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORD}|[\r\n]|{_BLANKS}", _DIGIT)),
    "afmoe": Rule((_thousands(), _AFMOE_SCRIPTS, _DEEPSEEK3)),
    "superbpe": Rule((r"\p{N}+", _thousands())),
    "falcon": Rule((*_FALCON, Digits(individual_digits=False), "[0-9]{3}")),
    "falcon3": Rule((*_FALCON, Digits(individual_digits=True))),
    "bloom poro-chat gpt3-finnish": Rule((_BLOOM,)),
    "viking": Rule((_BLOOM, _DIGIT)),
    "chameleon": Rule(
        (r"[\t\n]| {4}| {2}", _DIGIT, rf"[\p{{P}}{_ASCII_PUNCTUATION}]", _GPT2), add_bos=True
    ),
}
RULES = {name: rule for names, rule in _TABLE.items() for name in names.split()}

# Fine-tunes add tokens and leave the merges alone. StarCoder's first vocabulary and OpenAI's
# cl100k are absent because each is published with more than one rule.
_BY_MERGES = {
    (31_757, "Ġ", "Ġ"): "deepseek-coder",
    (48_872, "Ġ", "Ġ"): "starcoder",
    (48_900, "Ġ", "t"): "smollm",
    (50_000, "Ġ", "t"): "gpt-2",
    (50_009, "Ġ", "Ġ"): "mpt",  # GPT-NeoX's.
    (64_784, "Ġ", "t"): "falcon",
    (99_743, "Ġ", "Ġ"): "gpt-2",  # Aquila's.
    (99_757, "Ġ", "Ġ"): "deepseek-llm",
    (127_741, "Ġ", "t"): "deepseek-v3",
    (151_387, "Ġ", "Ġ"): "qwen2",
    (247_587, "Ġ", "Ġ"): "qwen35",
    (253_333, "Ġ", "Ġ"): "command-r",
    (269_443, "Ġ", "Ġ"): "tekken",
    (280_147, "Ġ", "Ġ"): "llama-bpe",
    (318_088, "Ġ", "Ġ"): "glm4",
    (446_189, "Ġ", "Ġ"): "gpt-4o",
}


def recognise(merges: Sequence[tuple[str, str]]) -> str | None:
    """The rule of a published vocabulary, known by its count of merges and the first of them."""
    return _BY_MERGES.get((len(merges), *merges[0])) if merges else None
