"""Tiny embedders and rerankers, made and saved by transformers, and what it computes from them.

Their values depend on the tensors' names alone, so that the converted files stay valid.
"""

import atexit
import json
import shutil
import string
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shunter.checkpoints.dummy_weights import DummyWeights
from tests.support.writing import write_safetensors

WIDTH, WINDOW = 32, 200
"""More than one span of attention, and than MPNet's furthest bucket."""
_LETTERS = string.ascii_lowercase
_WORDS = ["the", "sea", "yes", "no", "and", "at"]
_SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": WINDOW,
}
_BERT = {**_SIZES, "layer_norm_eps": 1e-3}
_ROBERTA = {**_BERT, "max_position_embeddings": WINDOW + 2, "type_vocab_size": 1}
_MODERN = {
    **_SIZES,
    "norm_eps": 1e-3,
    "local_attention": 12,
    "global_attn_every_n_layers": 2,
    "global_rope_theta": 900.0,
    "local_rope_theta": 300.0,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "cls_token_id": 0,
    "sep_token_id": 2,
}
_NOMIC = {
    **_BERT,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    "max_position_embeddings": 2048,
    # The published config has its authors' keys beside those of transformers.
    "n_embd": WIDTH,
    "n_inner": 64,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 8192,
    "layer_norm_epsilon": 1e-3,
    "rotary_emb_base": 300,
    "rotary_emb_fraction": 1.0,
    "activation_function": "swiglu",
    "rotary_emb_scale_base": None,
    **dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias"], False),
    **dict.fromkeys(["mlp_fc1_bias", "mlp_fc2_bias"], False),
}
_DECODER = {**_SIZES, "num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 1e-3}
_QWEN = {**_DECODER, "max_position_embeddings": 512, "tie_word_embeddings": True}
_GEMMA = {
    **_DECODER,
    "use_bidirectional_attention": True,
    "sliding_window": 12,
    "num_hidden_layers": 6,  # No file records that every sixth layer has no window.
    "query_pre_attn_scalar": 32,
}
PROMPTS = {"query": "find: ", "document": "keep: "}
TANH, IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"


def _word_pieces():
    special = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]  # MPNet's code takes 1 for padding.
    pieces = [*special, *_LETTERS, *(f"##{c}" for c in _LETTERS), *_WORDS, *".,:?"]
    tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    return tokenizer, dict(zip(["unk", "pad", "cls", "sep"], special, strict=True))


def _unigram():
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec

    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("E9\t65\nA\t20\n")  # é to e, and a line feed to a space.
        rules.flush()
        compiled = sentencepiece.SentencePieceNormalizer(rule_tsv=rules.name)
    charsmap = NormalizerSpec.FromString(compiled.serialized_normalizer_spec()).precompiled_charsmap
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = ["▁", *(f"▁{word}" for word in _WORDS), "er", *string.ascii_letters, *".,:?"]
    scored = [(p, 0.0) for p in special] + [(p, -2 - i / 8) for i, p in enumerate(pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    tokenizer.normalizer = normalizers.Precompiled(charsmap)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(special)
    return tokenizer, dict(zip(["bos", "pad", "eos", "unk"], special, strict=True))


def _bytes(single="<s> $A </s>", pair="<s> $A </s> $B </s>"):
    special = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), *(("Ġ", each) for each in ["no", *_LETTERS])]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    frame = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, frame)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer, {"bos": "<s>", "pad": "<pad>", "eos": "</s>"}


@dataclass(frozen=True)
class Tiny:
    architecture: str
    config: dict
    tokenizer: object
    pooling: str | None = None
    """Without one, the folder is not one of sentence-transformers'."""
    dense: tuple = ()
    """Each layer's width, bias and activation."""
    normalises: bool = True
    prompts: dict = field(default_factory=dict)
    converter: tuple | None = ()
    """Its options. None for a model of which no GGUF file is kept."""


def _reranker(family, config, tokenizer, **more):
    config = {**config, "id2label": {"0": "LABEL_0"}}
    return Tiny(f"{family}ForSequenceClassification", config, tokenizer, **more)


EMBEDDERS = {
    "bert": Tiny("BertModel", _BERT, _word_pieces, "mean_tokens"),
    "bert-dense": Tiny(
        "BertModel", _BERT, _word_pieces, "max_tokens", ((24, True, TANH),), False, PROMPTS, None
    ),
    "xlm-roberta": Tiny("XLMRobertaModel", _ROBERTA, _unigram, "cls_token"),
    "mpnet": Tiny("MPNetModel", _ROBERTA, _word_pieces, "mean_tokens", converter=None),
    "nomic-bert": Tiny("NomicBertModel", _NOMIC, _word_pieces, "mean_tokens"),
    "modernbert": Tiny("ModernBertModel", _MODERN, _bytes, "cls_token"),
    "qwen3-embedding": Tiny(
        "Qwen3Model", _QWEN, lambda: _bytes("$A </s>", "$A $B </s>"), "lasttoken", prompts=PROMPTS
    ),
    "embeddinggemma": Tiny(
        "Gemma3TextModel",
        _GEMMA,
        _bytes,
        "mean_tokens",
        ((64, False, IDENTITY), (WIDTH, False, IDENTITY)),
        prompts=PROMPTS,
        converter=("--sentence-transformers-dense-modules",),
    ),
}
_UNFRAMED = ("$A", "$A $B")
RERANKERS = {
    "bert-reranker": _reranker("Bert", _BERT, _word_pieces),
    "xlm-roberta-reranker": _reranker("XLMRoberta", _ROBERTA, _unigram),
    "modernbert-reranker": _reranker(
        "ModernBert", {**_MODERN, "classifier_pooling": "mean"}, _bytes
    ),
    "qwen3-reranker": Tiny("Qwen3ForCausalLM", _QWEN, lambda: _bytes(*_UNFRAMED)),
    "qwen3-classifier": _reranker(
        "Qwen3", {**_QWEN, "pad_token_id": 1}, lambda: _bytes(*_UNFRAMED), converter=None
    ),
}
MODELS = EMBEDDERS | RERANKERS
CONVERTED = [name for name, tiny in MODELS.items() if tiny.converter is not None]


def _values(name, shape):
    return DummyWeights(0).weight(name, tuple(shape))


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


@cache
def tiny_encoder(name):
    """Its folder. It is shared, so copy it before changing it."""
    import torch
    import transformers

    root = Path(tempfile.mkdtemp(prefix="shunter-"))
    atexit.register(shutil.rmtree, root)
    tiny, folder = MODELS[name], root / name
    tokenizer, roles = tiny.tokenizer()
    kind = getattr(transformers, tiny.architecture)
    model = kind(kind.config_class(**tiny.config, vocab_size=tokenizer.get_vocab_size()))
    for key, parameter in model.named_parameters():
        parameter.data = torch.tensor(_values(key, parameter.shape).floats())
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {f"{role}_token": token for role, token in roles.items()}
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named}
    )
    if tiny.pooling:
        _write_modules(tiny, folder)
    return folder


def _write_modules(tiny, folder):
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False}
    write_json(folder / "1_Pooling/config.json", {**pooling, f"pooling_mode_{tiny.pooling}": True})
    kinds, before = ["Transformer", "Pooling"], WIDTH
    for width, bias, activation in tiny.dense:
        own = folder / f"{len(kinds)}_Dense"
        layer = {"in_features": before, "out_features": width, "bias": bias}
        write_json(own / "config.json", {**layer, "activation_function": activation})
        shapes = {"linear.weight": (width, before), **({"linear.bias": (width,)} if bias else {})}
        write_safetensors(own / "model.safetensors", [_values(*each) for each in shapes.items()])
        kinds.append("Dense")
        before = width
    kinds += ["Normalize"] * tiny.normalises
    listed = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": WINDOW})
    write_json(folder / "config_sentence_transformers.json", {"prompts": tiny.prompts})


@cache
def _loaded(folder, architecture):
    import transformers

    model = getattr(transformers, architecture).from_pretrained(folder, dtype="float32")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def outputs(folder, architecture, *texts, **tokenizing):
    """What transformers makes of one text, or of a pair."""
    import torch

    model, tokenizer = _loaded(folder, architecture)
    typed = getattr(model.config, "type_vocab_size", 1) > 1
    inputs = tokenizer(
        *([text] for text in texts), return_tensors="pt", return_token_type_ids=typed, **tokenizing
    )
    with torch.inference_mode():
        return model(**inputs)


def hidden_states(name, text, **tokenizing):
    found = outputs(tiny_encoder(name), MODELS[name].architecture, text, **tokenizing)
    return found.last_hidden_state[0].numpy()


def expected_vector(name, text, **tokenizing):
    tiny, rows = MODELS[name], hidden_states(name, text, **tokenizing)
    pooled = {
        "mean_tokens": rows.mean(0),
        "max_tokens": rows.max(0),
        "cls_token": rows[0],
        "lasttoken": rows[-1],
    }
    vector = pooled[tiny.pooling]
    for width, bias, activation in tiny.dense:
        vector = _values("linear.weight", (width, len(vector))).floats() @ vector
        vector += _values("linear.bias", (width,)).floats() if bias else 0
        vector = np.tanh(vector) if activation == TANH else vector
    return vector / np.linalg.norm(vector) if tiny.normalises else vector
