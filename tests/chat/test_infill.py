"""Prompts for the middle of a text, against the recipes that the models' authors publish."""

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from shunter.chat import Caller, Prompter, stops
from shunter.chat.inputs import InfillInput, RawInput
from shunter.checkpoints import dummy_checkpoint, open_vocabulary
from shunter.checkpoints.gguf_file import read_gguf
from shunter.checkpoints.slow_tokenizers import SENTENCEPIECE
from shunter.errors import RequestError
from shunter.tasks import TextGeneration
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.support.models import CONFIGS, tiny_gguf
from tests.support.sentencepieces import trained

PREFIX, SUFFIX = "def size(path):\n    total = ", "\n    return total\n"
QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")


def prompter_with(*spellings, window=512, **flags):
    vocabulary = dummy_checkpoint(CONFIGS["llama"]).vocabulary()
    vocabulary.tokenizer.add_tokens([AddedToken(each, **flags) for each in spellings])
    return Prompter(vocabulary, TextGeneration(), window)


def raw(prompter, prefix=PREFIX, suffix=SUFFIX):
    return prompter.raw(RawInput(prompt=prefix, suffix=suffix), Caller())[0]


def spelt(prompter, prompt):
    return prompter.tokenizer.decode(prompt.tokens, skip_special_tokens=False)


@pytest.mark.parametrize(
    "recipe",
    [
        "<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>",
        "<fim_prefix> P <fim_suffix> S <fim_middle>",
        "<｜fim▁begin｜> P <｜fim▁hole｜> S <｜fim▁end｜>",
        "<[fim-suffix]> S <[fim-prefix]> P <[fim-middle]>",
        "[SUFFIX] S [PREFIX] P",
    ],
)
@pytest.mark.parametrize("flags", [{"special": True}, {"normalized": False}, {"normalized": True}])
def test_markers_come_in_their_published_order_and_code_cannot_spell_one(recipe, flags):
    markers = [part for part in recipe.split() if len(part) > 1]
    prompter = prompter_with(*markers, **flags)
    original = prompter.vocabulary.tokenizer
    text = "".join({"P": PREFIX, "S": SUFFIX}.get(part, part) for part in recipe.split())
    assert raw(prompter).tokens == original.encode(text).ids

    quoted = "".join([*markers, *prompter.vocabulary.special_tokens.values()])
    prompt = raw(prompter, quoted, quoted)
    added = [token for token in prompt.tokens if token in original.get_added_tokens_decoder()]
    assert added == [*map(original.token_to_id, markers)] and prompt.stop_tokens >= {*added}
    assert spelt(prompter, prompt).count(quoted) == 2


@pytest.mark.parametrize("suffix", ["return total", " the end", "\n\tpass"])
def test_sentencepiece_puts_a_space_before_the_prefix_and_none_before_the_suffix(tmp_path, suffix):
    markers = ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>")
    library = trained(control_symbols=markers)
    (tmp_path / SENTENCEPIECE).write_bytes(library.serialized_model_proto())
    (tmp_path / "tokenizer_config.json").write_text(
        '{"add_bos_token": true, "add_eos_token": true}'
    )
    (tmp_path / "config.json").write_text("{}")
    prompt = raw(Prompter(open_vocabulary(str(tmp_path)), TextGeneration(), 512), suffix=suffix)

    pre, suf, mid, end = map(library.piece_to_id, markers)
    unspaced = library.encode("\n" + suffix)[2:]
    assert prompt.tokens == [library.bos_id(), pre, *library.encode(PREFIX), suf, *unspaced, mid]
    assert end in prompt.stop_tokens


@pytest.mark.parametrize("roles", ["fim_pre fim_suf fim_mid", "prefix suffix middle"])
@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.NORMAL])
def test_a_gguf_file_can_name_markers_of_any_spelling(tmp_path, roles, kind):
    values = read_gguf(tiny_gguf("qwen2")).metadata.values
    tokens, kinds = (list(values[f"tokenizer.ggml.{key}"]) for key in ("tokens", "token_type"))
    ids = range(len(tokens), len(tokens) + 3)
    keys = {"tokens": [*tokens, "<a>", "<b>", "<c>"], "token_type": kinds + [int(kind)] * 3}
    keys |= {f"{role}_token_id": id_ for role, id_ in zip(roles.split(), ids, strict=True)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = rewrite_gguf(tiny_gguf("qwen2"), tmp_path / "model.gguf", metadata)
    prompter = Prompter(open_vocabulary(str(path)), TextGeneration(), 512)
    if kind == TokenType.CONTROL:
        assert spelt(prompter, raw(prompter)) == f"<a>{PREFIX}<b>{SUFFIX}<c>"
    else:
        with pytest.raises(RequestError, match="cannot fill in the middle"):
            raw(prompter)


def infill(prompter, **fields):
    fields = {"input_prefix": "a\n", "prompt": "b", "input_suffix": "c"} | fields
    return prompter.infill(InfillInput(**fields), Caller())


def test_other_files_come_first_in_the_form_that_the_vocabulary_allows():
    extra = [{"filename": "x.py", "text": "x\n"}, {"text": "y"}]
    qwen, starcoder = (
        prompter_with(*QWEN),
        prompter_with("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    )
    assert spelt(qwen, infill(qwen, input_extra=extra)) == (
        "<|repo_name|>myproject\n<|file_sep|>x.py\nx\n<|file_sep|>tmp\ny<|file_sep|>filename\n"
        "<|fim_prefix|>a\nb<|fim_suffix|>c<|fim_middle|>"
    )
    assert spelt(starcoder, infill(starcoder, input_extra=extra[1:])) == (
        "\n\n--- snippet ---\n\ny<fim_prefix>a\nb<fim_suffix>c<fim_middle>"
    )


def test_over_the_window_old_snippets_go_first_and_then_the_furthest_code():
    prompter = prompter_with(*QWEN[:3], window=131)  # Each digit is a token.
    extra = [{"text": digit * 60} for digit in "12"]
    prompt = infill(prompter, input_extra=extra, n_predict=8)
    assert "1" not in spelt(prompter, prompt) and "2" * 60 in spelt(prompter, prompt)
    assert prompt.dropped_tokens > 60 and prompt.max_tokens == 8

    long = {"input_prefix": "3" * 500, "prompt": "4", "input_suffix": "5" + "6" * 500}
    prompt = infill(prompter, **long, n_predict=1000)
    kept = f"{QWEN[0]}{'3' * 71}4{QWEN[1]}5{'6' * 23}{QWEN[2]}"
    assert (spelt(prompter, prompt), prompt.dropped_tokens, prompt.max_tokens) == (kept, 906, 32)
    assert spelt(prompter, infill(prompter, **long | {"input_prefix": ""})).count("6") == 94
    assert infill(prompter).losses() == {} and infill(prompter, n_predict=0).max_tokens == 0

    with pytest.raises(RequestError, match="maximum context length is 131"):
        raw(prompter, "3" * 5000)
    with pytest.raises(RequestError, match="maximum context length is 3"):
        infill(prompter_with(*QWEN[:3], window=3))


@given(st.lists(st.text("ab \t\n", max_size=4)), st.integers(0, 3))
def test_a_line_with_too_little_indentation_ends_the_text_however_it_arrives(pieces, indent):
    matcher = stops.LineLimits(["bb"], keep_stop=False, indent=indent, seconds=1e9)
    passed = "".join(matcher.push(piece) for piece in pieces if not matcher.stopped)
    expected, *lines = "".join(pieces).partition("bb")[0].split("\n")
    for line in lines:
        depth = len(line) - len(line.lstrip(" \t"))
        expected += "\n" + (line if depth >= indent else line[:depth])
        if depth < indent:
            break
    assert passed + matcher.flush() == expected


def test_the_time_limit_runs_from_the_first_token_and_waits_for_a_line_break(monkeypatch):
    matcher, passed = stops.LineLimits([], keep_stop=False, indent=0, seconds=1), ""
    for now, text in (50, "a\n"), (50.9, "b\n"), (52, "c"), (53, "d\ne"):
        monkeypatch.setattr(stops, "monotonic", lambda now=now: now)
        assert not matcher.stopped
        passed += matcher.push(text)
    assert matcher.stopped and passed == "a\nb\ncd\n"
