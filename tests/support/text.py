"""Seeded prose and conversations, and tokenizers of kinds that no test checkpoint has."""

import random
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shunter.checkpoints import Vocabulary
from shunter.tasks import TextGeneration

TOKEN_ROUTED = TextGeneration({"max_tokens": 256}, template_is_optional=True, i64_context=True)

WORDS = " ".join(topics.values()).split()


def prose(rng, words):
    start = rng.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def conversation(messages, words=30, seed=0):
    """Alternating turns that end with the user's."""
    rng = random.Random(seed)
    roles = ("user", "assistant")
    return [
        {"role": roles[(messages - 1 - i) % 2], "content": prose(rng, rng.randint(1, 2 * words))}
        for i in range(messages)
    ]


def sentencepiece_vocabulary(legacy):
    """Llama 2's kind: a space is added in front, and unknown characters fall back to bytes."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("i", "n")]
    entries = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    entries += [*map(chr, range(33, 127)), *map("".join, merges)]
    vocab = {entry: index for index, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Vocabulary(tokenizer)
