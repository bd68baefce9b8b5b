"""Small models from the sentencepiece library's own trainer, and texts that try a tokenizer."""

import io
from functools import cache
from pydoc_data.topics import topics

import sentencepiece
from hypothesis import strategies as st

PROSE = topics["specialnames"][:20_000]
PIECES = (
    *("Hello", " world", "I'LL", "don't", "'S", "camelCaseHTTP", "1234567", "3.14", "٣٤", "½"),
    *(" ", "   ", "\t", "\n", "\r\n", " \n\n ", "\xa0", "\u3000", "...", "?!/", "a/b", "\0"),
    *("naïve", "e\u0301", "हिन्दी", "ไทย", "日本語", "Ωμέγα", "👩‍🚀"),
    *("<|im_start|>", "<|tool_call|>"),
)
# Raw prompts parse a special token's spelling, which the sentencepiece library leaves as text.
_PLAIN = st.text(st.characters(codec="utf-8", exclude_characters=">"), max_size=4)
TEXTS = st.lists(st.sampled_from(PIECES) | _PLAIN, max_size=30).map("".join)

LLAMA = {
    "model_type": "bpe",
    "vocab_size": 1000,
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "control_symbols": ("[INST]", "[/INST]"),
}
GEMMA = {
    "add_dummy_prefix": False,
    "control_symbols": ("<end_of_turn>",),
    "user_defined_symbols": ("\n", "\n\n", "▁▁", "▁▁▁", "..."),
}


@cache
def trained(**options):
    """Like Llama's unless `options` differ."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **{key: list(v) if type(v) is tuple else v for key, v in (LLAMA | options).items()},
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
