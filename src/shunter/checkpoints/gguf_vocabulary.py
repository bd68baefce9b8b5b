"""Rebuilds a tokenizer from the vocabulary in a GGUF file's metadata."""

import base64
import re
from collections.abc import Callable

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer

from shunter.checkpoints import bpe, chat_templates, encoder_vocabularies
from shunter.checkpoints.config import Config
from shunter.checkpoints.metaspace import MARK, Prefix
from shunter.checkpoints.pre_tokenizers import RULES, TO_BYTES, Rule, recognise
from shunter.checkpoints.vocabulary import Vocabulary

MARKED_SPACES = ("gemma4", "sarvam-moe")
"""Pre-tokenizers that mark spaces as SentencePiece does, in files that list their merges."""

# A file has room for only a few ids, so the other tokens that end a turn are known by sight.
_END_OF_GENERATION = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<end_of_utterance>", "<end_of_turn>"),
    *("<eos>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "[e~["),
)
_FILLER = re.compile(r"\[PAD\d+\]")
"""What the converter calls a row of the embedding that has no token."""
_GEMMA_MARKUP = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_\w+)\|>')
"""Special tokens of Gemma 4 that the converter stores as ordinary added ones."""
_GEMMA_TURNS = ("<start_of_turn>", "<end_of_turn>")
"""Special tokens of Gemma 3 that some published files store as pieces of text."""
_ROLES = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token", "unknown": "unk_token"}
_INFILL_KEYS = {
    **{f"{name}_token_id": name[:3] for name in ("prefix", "suffix", "middle")},
    **{f"fim_{role}_token_id": role for role in ("pre", "suf", "mid", "pad", "rep", "sep")},
}
"""The older spellings first, so that the newer ones win."""

# Steps that no tokenizer of the BPE kind has here, and the values that leave them out.
_NEUTRAL: dict[str, object] = {
    "remove_extra_whitespaces": False,
    "precompiled_charsmap": [],
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
}


class _Tokens:
    def __init__(self, keys: Config) -> None:
        self.spellings = list(keys.list_of(str, "tokens"))
        self.kinds = list(keys.list_of(int, "token_type", [1] * len(self.spellings)))
        if len(self.kinds) != len(self.spellings):
            raise keys.error("token_type", "does not have an entry for each token")
        self.ids = {
            token: index
            for index, token in enumerate(self.spellings)
            if self.kinds[index] == TokenType.NORMAL or not _FILLER.fullmatch(token)
        }
        for token in self.ids.keys() & _GEMMA_TURNS:
            if self.kinds[self.ids[token]] == TokenType.NORMAL:
                self.kinds[self.ids[token]] = TokenType.CONTROL

    def of_kind(self, *kinds: TokenType) -> dict[str, int]:
        return {token: index for token, index in self.ids.items() if self.kinds[index] in kinds}

    def restore(self, token: str, original: str) -> bool:
        """The converter stores added tokens decoded, but merges need the original spellings."""
        if token not in self.ids or original in self.ids:
            return False
        self.ids[original] = self.ids.pop(token)
        return True


def read_vocabulary(metadata: Config) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    build = keys.choice("model", _MODELS)
    if keys.text("pre", "") in MARKED_SPACES:
        build = _marked_spaces
    if build is _sentencepiece:
        # Ollama's files of Gemma do not say that it has no prefix.
        prefix = not metadata.text("general.architecture").startswith("gemma")
        keys = keys.with_defaults(bos_token_id=1, eos_token_id=2, add_space_prefix=prefix)
    if build is _word_pieces:
        keys = _with_bert_roles(keys)
    elif build is _unigram:
        keys = keys.with_defaults(bos_token_id=0, eos_token_id=2, add_eos_token=True)
    else:
        for key, neutral in _NEUTRAL.items():
            keys.only(key, neutral)
    tokens = _Tokens(keys)
    role_ids = {
        role: keys.count(key, least=0, most=len(tokens.spellings) - 1)
        for role in (*_ROLES, "eot", "eom")
        if (key := f"{role}_token_id") in keys
    }

    tokenizer, add_bos = build(keys, tokens)
    added = tokens.of_kind(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    tokenizer.add_tokens([_added_token(token, tokens) for token in added])
    start = role_ids.get("bos") if keys.flag("add_bos_token", add_bos) else None
    end = role_ids.get("eos") if keys.flag("add_eos_token", False) else None
    is_roberta = metadata.text("general.architecture") == "bert" and build is not _word_pieces
    bpe.frame_prompts(tokenizer, start, end, doubled=is_roberta)

    stop_tokens = {role_ids[role] for role in ("eos", "eot", "eom") if role in role_ids}
    stop_tokens |= _listed_stop_tokens(keys, len(tokens.spellings)) | _known_stop_tokens(added)
    return Vocabulary(
        tokenizer,
        _chat_template(metadata),
        {_ROLES[role]: tokens.spellings[role_ids[role]] for role in _ROLES if role in role_ids},
        frozenset(stop_tokens),
        chat_start=start,
        infill_tokens=_infill_tokens(keys, added),
    )


def _added_token(token: str, tokens: _Tokens) -> AddedToken:
    kind = tokens.kinds[tokens.ids[token]]
    special = kind != TokenType.USER_DEFINED or bool(_GEMMA_MARKUP.fullmatch(token))
    # Phi-3's tokens swallow the white space after them, which no key records.
    rstrip = "<|placeholder1|>" in tokens.ids and token not in ("<unk>", "<s>", "<|endoftext|>")
    normalized = MARK in token and not special  # It is the normaliser that marks spaces.
    return AddedToken(token, special=special, normalized=normalized, rstrip=rstrip)


def _listed_stop_tokens(keys: Config, size: int) -> set[int]:
    """Ollama's key for a model that has several."""
    listed = set(keys.list_of(int, "eos_token_ids", []))
    if not all(0 <= token < size for token in listed):
        raise keys.error("eos_token_ids", "has an id that is not a token's")
    return listed


def _known_stop_tokens(added: dict[str, int]) -> set[int]:
    # Phi ends a turn with `<|end|>`. Where a turn has several messages, it ends only one of them.
    several = "<|return|>" in added or "<|flush|>" in added
    known = _END_OF_GENERATION if several else (*_END_OF_GENERATION, "<|end|>")
    return {added[token] for token in known if token in added}


def _infill_tokens(keys: Config, added: dict[str, int]) -> dict[str, str]:
    """Old converters gave CodeLlama's ids to any Llama, so pieces of text do not count."""
    spellings = {token: spelling for spelling, token in added.items()}
    given = ((role, keys.values.get(key)) for key, role in _INFILL_KEYS.items())
    return {role: spellings[id_] for role, id_ in given if type(id_) is int and id_ in spellings}


def _chat_template(metadata: Config) -> str | None:
    key = "tokenizer.chat_template"
    named = metadata.under(key)
    templates = {name: named.text(name) for name in named.values}
    if default := metadata.text(key, ""):
        templates[chat_templates.DEFAULT] = default
    return chat_templates.combine(templates)


def _byte_level(keys: Config, tokens: _Tokens) -> tuple[Tokenizer, bool]:
    merges = bpe.split_merges(keys.list_of(str, "merges"))
    rule = _rule(keys, tokens, merges)
    for blank in " \t\n\r":  # Falcon 3 lists its line feed as an added token.
        ((symbol, _),) = TO_BYTES.pre_tokenize_str(blank)
        if tokens.restore(blank, symbol):
            tokens.kinds[tokens.ids[symbol]] = TokenType.NORMAL
    return bpe.byte_level(keys.origin, tokens.ids, merges, rule), rule.add_bos


def _rule(keys: Config, tokens: _Tokens, merges: bpe.Merges) -> Rule:
    name: str | None = keys.text("pre", "default")
    if name in ("", "default") and not (name := recognise(merges)):
        state = "is missing" if "pre" not in keys else "names no rule"
        raise keys.error(
            "pre",
            f"{state}, and the vocabulary is not one that Shunter knows, so it cannot tell how to "
            "split text: use a file that a current llama.cpp converted, or the original model",
        )
    if name == "refact" and "<|end_of_text|>" in tokens.ids:
        return RULES["gpt-2"]  # Granite 3 has Refact's merges, but does not split off digits.
    if name not in RULES:
        problem = f"is {name!r:.60}, a pre-tokenizer that Shunter lacks: use the original model"
        raise keys.error("pre", problem)
    return RULES[name]


def _sentencepiece(keys: Config, tokens: _Tokens) -> tuple[Tokenizer, bool]:
    scores = keys.list_of(float, "scores")
    if len(scores) <= max(tokens.ids.values(), default=-1):
        raise keys.error("scores", "does not have an entry for each token")
    pieces = tokens.of_kind(TokenType.NORMAL)
    merges = bpe.merges_by_score(keys.origin, {piece: scores[i] for piece, i in pieces.items()})
    return _marked_spaces(keys, tokens, merges)


def _marked_spaces(
    keys: Config, tokens: _Tokens, merges: bpe.Merges | None = None
) -> tuple[Tokenizer, bool]:
    if merges is None:
        merges = bpe.split_merges(keys.list_of(str, "merges"))
    for token in tokens.of_kind(TokenType.USER_DEFINED):
        tokens.restore(token, token.replace(" ", MARK))
    unknown = next(iter(tokens.of_kind(TokenType.UNKNOWN)), None)
    prefix: Prefix = "always" if keys.flag("add_space_prefix", False) else "never"
    tokenizer = bpe.sentencepiece(keys.origin, tokens.ids, merges, unknown, prefix)
    return tokenizer, keys.text("pre", "") != "sarvam-moe"


def _with_bert_roles(keys: Config) -> Config:
    """The converter has given the two ends several names. It misspells the second."""
    start = keys.count(keys.spelling("cls_token_id", "bos_token_id"), 101, least=0)
    end = keys.count(keys.spelling("seperator_token_id", "eos_token_id"), 102, least=0)
    framed = {"add_bos_token": True, "add_eos_token": True}
    keys = keys.with_defaults(unknown_token_id=100)
    return keys.updated(bos_token_id=start, eos_token_id=end, **framed)


def _word_pieces(keys: Config, tokens: _Tokens) -> tuple[Tokenizer, bool]:
    """The converter marks the pieces that start a word, instead of those that continue one."""
    last = len(tokens.spellings) - 1
    for role in "bos", "eos", "unknown":
        tokens.kinds[keys.count(f"{role}_token_id", least=0, most=last)] = TokenType.CONTROL
    for index, piece in enumerate(tokens.spellings):
        if tokens.kinds[index] != TokenType.CONTROL:
            tokens.spellings[index] = piece[1:] if piece.startswith(MARK) else f"##{piece}"
    tokens.ids = {tokens.spellings[index]: index for index in tokens.ids.values()}
    # Older files do not say, but only a vocabulary that keeps case has a use for capitals.
    lowercase = keys.flag("normalizer.lowercase", "A" not in tokens.ids)
    plain = keys.flag("normalizer.strip_accents", lowercase)
    spelling = tokens.spellings[keys.count("unknown_token_id", least=0)]
    return encoder_vocabularies.word_pieces(tokens.ids, spelling, lowercase, plain), True


def _unigram(keys: Config, tokens: _Tokens) -> tuple[Tokenizer, bool]:
    """Its keys for spaces go unread: the converter can take them from unrelated settings."""
    if len(scores := keys.list_of(float, "scores")) != len(tokens.spellings):
        raise keys.error("scores", "does not have an entry for each token")
    scored = list(zip(tokens.spellings, scores, strict=True))
    unknown = keys.count("unknown_token_id", 3, least=0, most=len(scored) - 1)
    return encoder_vocabularies.unigram(keys.origin, scored, unknown, _charsmap(keys)), True


def _charsmap(keys: Config) -> bytes:
    """Ollama's snowflake-arctic-embed2 has it in base64, with a string for each character."""
    stored = keys.values.get(key := "precompiled_charsmap")
    if isinstance(stored, list) and stored and isinstance(stored[0], str):
        with bpe.refusing(f"{keys.origin} has an invalid tokenizer"):
            return base64.b64decode("".join(stored), validate=True)
    return bytes(code % 256 for code in keys.list_of(int, key, []))


_MODELS: dict[str, Callable[[Config, _Tokens], tuple[Tokenizer, bool]]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _marked_spaces,
    "bert": _word_pieces,
    "t5": _unigram,
}
"""Each gives a tokenizer, and whether prompts get the start token by default."""
