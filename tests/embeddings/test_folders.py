"""What a sentence-transformers folder can say, and what becomes of each saying."""

import base64
import json
import shutil

import gguf
import numpy as np
import pytest

from shunter import LLM
from shunter.errors import LoadError, RequestError
from tests.checkpoints.gguf_files import rewrite_gguf
from tests.embeddings.texts import QUERY, TEXTS
from tests.support.encoders import (
    IDENTITY,
    WIDTH,
    expected_vector,
    hidden_states,
    outputs,
    tiny_encoder,
    write_json,
)
from tests.support.models import edited, tiny_gguf, tiny_model

TEXT = TEXTS[0]


@pytest.fixture
def changed(tmp_path):
    """A copy of a tiny model in which some documents have been replaced. None removes one."""

    def change(name, documents):
        folder = shutil.copytree(tiny_encoder(name), tmp_path / "changed")
        for path, value in documents.items():
            (folder / path).unlink() if value is None else write_json(folder / path, value)
        return folder

    return change


def embed(model, text=TEXT, fields=None, **settings):
    with LLM(model, dtype="float32", **settings) as llm:
        return llm.embed(text, **fields or {})[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5)


def modules(*kinds):
    package = "sentence_transformers.base.modules."
    named = [("", "Transformer"), *((f"{i}_{kind}", kind) for i, kind in enumerate(kinds, 1))]
    return [{"path": path, "type": package + kind} for path, kind in named]


def test_several_pooling_modes_lie_side_by_side(changed):
    modes = ["weightedmean", "cls", "mean_sqrt_len_tokens", "lasttoken"]
    documents = {
        "1_Pooling/config.json": {"pooling_mode": modes},
        "modules.json": modules("Pooling"),
    }
    rows = hidden_states("bert", TEXT)
    weighted = np.average(rows, 0, weights=range(1, len(rows) + 1))
    expected = [weighted, rows[0], rows.sum(0) / len(rows) ** 0.5, rows[-1]]
    assert_close(embed(changed("bert", documents)), np.concatenate(expected))


def test_a_default_prompt_applies_and_can_be_left_out_of_the_pooling(changed):
    documents = {
        "config_sentence_transformers.json": {
            "prompts": {"q": "the sea "},
            "default_prompt_name": "q",
        },
        "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
    }
    expected = hidden_states("bert", "the sea " + TEXT)[3:].mean(0)
    assert_close(embed(changed("bert", documents), fields={"normalize": False}), expected)


@pytest.mark.parametrize("fields", [{"prompt_name": "query"}, {"input_type": "query"}])
def test_a_request_chooses_a_prompt(fields):
    found = embed(tiny_encoder("embeddinggemma"), fields=fields)
    assert_close(found, expected_vector("embeddinggemma", "find: " + TEXT))


def test_a_folder_can_lower_the_case_and_cut_its_vectors(changed):
    documents = {
        "sentence_bert_config.json": {"do_lower_case": True},
        "config_sentence_transformers.json": {"truncate_dim": 8},
    }
    expected = expected_vector("modernbert", TEXT.lower())[:8]
    assert_close(embed(changed("modernbert", documents)), expected / np.linalg.norm(expected))


def test_lowering_the_case_spares_special_tokens(changed):
    folder = changed("bert", {"sentence_bert_config.json": {"do_lower_case": True}})
    assert_close(embed(folder, "Sea [SEP] no"), expected_vector("bert", "sea [SEP] no"))


def test_input_type_passes_over_empty_prompts(changed):
    prompts = {"query": "", "document": "", "passage": "at "}
    folder = changed("bert", {"config_sentence_transformers.json": {"prompts": prompts}})
    with LLM(folder) as llm:
        assert np.array_equal(llm.embed(TEXT, input_type="document"), llm.embed("at " + TEXT))
        assert np.array_equal(llm.embed(TEXT, input_type="query"), llm.embed(TEXT))
        with pytest.raises(RequestError, match="not both"):
            llm.embed(TEXT, input_type="query", prompt_name="passage")


@pytest.mark.parametrize("prompts", [{"query": "", "document": ""}, {"sts": "at "}])
def test_an_input_type_that_would_choose_nothing_is_refused(changed, prompts):
    folder = changed("bert", {"config_sentence_transformers.json": {"prompts": prompts}})
    with pytest.raises(RequestError, match="no prompts for queries or documents"):
        embed(folder, fields={"input_type": "query"})


def stored(name, file, **changes):
    return {file: {**json.loads((tiny_encoder(name) / file).read_text()), **changes}}


@pytest.mark.parametrize("name", ["qwen3-embedding", "modernbert"])
def test_an_end_token_that_only_the_tokenizers_config_asks_for_is_added(changed, caplog, name):
    documents = stored(name, "tokenizer.json")
    documents["tokenizer.json"]["post_processor"]["single"].pop()
    documents |= stored(name, "tokenizer_config.json", add_eos_token=True)
    assert_close(embed(changed(name, documents)), expected_vector(name, TEXT))
    assert "no end token" not in caplog.text


def test_a_file_that_pools_the_last_token_and_adds_no_end_token_is_warned_of(tmp_path, caplog):
    metadata = {"tokenizer.ggml.add_eos_token": None}
    embed(rewrite_gguf(tiny_gguf("qwen3-embedding"), tmp_path / "old.gguf", metadata))
    assert "no end token" in caplog.text


def test_ollamas_embeddinggemma_is_refused_as_that(tmp_path):
    dense = "dense.0.weight", np.zeros((4, 4), np.float32), None
    with pytest.raises(LoadError, match=r"Ollama's.*EmbeddingGemma"):
        LLM(rewrite_gguf(tiny_gguf("gemma3"), tmp_path / "ollama.gguf", tensors=[dense]))


def test_ollamas_spelling_of_the_normalising_rules_gives_the_same_bits(tmp_path):
    file, key = tiny_gguf("xlm-roberta"), "tokenizer.ggml.precompiled_charsmap"
    spelt = base64.b64encode(bytes(gguf.GGUFReader(file).fields[key].contents())).decode()
    other = rewrite_gguf(file, tmp_path / "ollama.gguf", {key: list(spelt)})
    assert np.array_equal(embed(other, "thé sea"), embed(file, "the sea"))


def test_white_space_at_the_end_gives_xlm_roberta_no_token(changed):
    name, marks = "xlm-roberta", {"type": "Metaspace", "replacement": "▁"}
    documents = stored(name, "tokenizer.json", pre_tokenizer=marks)
    documents |= stored(name, "tokenizer_config.json", tokenizer_class="XLMRobertaTokenizer")
    assert_close(embed(changed(name, documents), "the sea\n"), expected_vector(name, "the sea"))


@pytest.mark.parametrize("model", [tiny_encoder, tiny_gguf])
def test_a_unigram_vocabulary_reads_special_tokens_in_a_document_as_text(model):
    with LLM(model("xlm-roberta-reranker")) as llm:
        # It has no piece for any of these marks.
        tagged, plain = llm.rerank(QUERY, ["the <s>sea</s> <pad>", "the (s)sea(/s) (pad)"])
    assert tagged == plain


def test_the_window_is_the_trained_one_unless_more_is_asked_for(changed):
    folder, text = changed("bert", {"sentence_bert_config.json": {"max_seq_length": 16}}), TEXTS[3]
    with pytest.raises(RequestError, match="window of 16 tokens"):
        embed(folder, text)
    assert_close(embed(folder, text, max_model_len=200), expected_vector("bert", text))


def test_without_modules_an_encoder_takes_the_mean_and_says_so(changed, caplog):
    folder = changed("xlm-roberta", {"modules.json": None})
    rows = hidden_states("xlm-roberta", TEXT)
    assert_close(embed(folder), rows.mean(0))
    assert "--pooling is mean" in caplog.text
    assert_close(embed(folder, pooling="cls"), rows[0])


def test_a_language_model_embeds_by_its_last_token_if_asked_to():
    folder = tiny_encoder("qwen3-reranker")
    expected = outputs(folder, "Qwen3Model", TEXT).last_hidden_state[0, -1]
    assert_close(embed(folder, task="embed"), expected)


def test_a_reranker_uses_its_own_template_and_answers(changed):
    template = "{% for m in messages %}{{ m.role }}={{ m.content | trim }};{% endfor %}"
    documents = {
        "modules.json": modules("LogitScore"),
        "1_LogitScore/config.json": {"true_token_id": 40, "false_token_id": 41},
        "config_sentence_transformers.json": {
            "prompts": {"q": "Judge"},
            "default_prompt_name": "q",
        },
    }
    folder = changed("qwen3-reranker", documents)
    (folder / "chat_template.jinja").write_text(template)
    with LLM(folder, dtype="float32") as llm:
        (found,) = llm.rerank(QUERY, [f" {TEXT} "], raw_scores=True)
    prompt = f"system=Judge;query={QUERY};document={TEXT};"
    logits = outputs(tiny_encoder("qwen3-reranker"), "Qwen3ForCausalLM", prompt).logits[0, -1]
    assert_close(found, logits[40] - logits[41])


def test_the_fingerprint_follows_the_modules_and_the_flags(changed):
    def fingerprint(model, **settings):
        with LLM(model, **settings) as llm:
            return llm._runtime.fingerprint

    other = changed("bert", {"1_Pooling/config.json": {"pooling_mode": "max"}})
    plain = tiny_encoder("bert")
    assert len({fingerprint(plain), fingerprint(plain, pooling="cls"), fingerprint(other)}) == 3


_DENSE = {"out_features": 24, "activation_function": IDENTITY}


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ({"modules.json": {}}, "does not hold a list"),
        ({"modules.json": [{"type": "x.Pooling", "path": "../up"}]}, "not a folder beside it"),
        ({"modules.json": modules("Pooling", "Dense", "LSTM")}, "cannot run 'LSTM'"),
        ({"modules.json": modules("Pooling", "Normalize", "Dropout")}, "cannot run 'Normalize'"),
        ({"1_Pooling/config.json": None}, "1_Pooling/config.json is missing"),
        ({"1_Pooling/config.json": {"pooling_mode": "sum"}}, "1_Pooling/config.json: pooling_mode"),
        ({"2_Dense/config.json": {**_DENSE, "use_residual": True}}, "use_residual"),
        ({"2_Dense/config.json": {**_DENSE, "activation_function": "os.x"}}, "activation_function"),
        ({"2_Dense/config.json": {**_DENSE, "bias": False}}, "2_Dense.linear.bias has no place"),
        ({"2_Dense/model.safetensors": None}, "2_Dense.linear.weight is missing"),
        ({"2_Dense/model.safetensors": None, "2_Dense/pytorch_model.bin": 0}, "is a pickle"),
        ({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "x"}}, "default_prompt"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "chat template"),
    ],
)
def test_what_would_not_be_computed_is_refused_by_name(changed, documents, message):
    with pytest.raises(LoadError, match=message):
        LLM(changed("bert-dense", documents))


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (lambda: tiny_encoder("bert"), {"task": "generate"}, "generates no text"),
        (lambda: tiny_encoder("bert"), {"task": "rerank"}, "no head that scores"),
        (lambda: tiny_model("gpt2"), {"task": "embed"}, "cannot embed with this family"),
        (lambda: tiny_gguf("qwen2"), {"pooling": "last"}, "whether a token may see later ones"),
        (lambda: tiny_gguf("qwen3"), {"task": "rerank"}, "cannot rerank"),
    ],
)
def test_a_task_that_the_model_cannot_do_is_refused(model, settings, message):
    with pytest.raises(LoadError, match=message):
        LLM(model(), **settings)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bert-reranker", {"id2label": {"0": "no", "1": "yes"}}, "has 2 labels"),
        ("bert", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("nomic-bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("qwen3-classifier", {"auto_map": {"AutoModel": "own.Qwen3Model"}}, "own code"),
        ("qwen3-classifier", {"is_causal": False}, "is_causal"),
    ],
)
def test_a_relative_that_computes_otherwise_is_refused(tmp_path, name, settings, message):
    with pytest.raises(LoadError, match=message):
        LLM(edited(tiny_encoder(name), tmp_path, settings))


def test_a_folder_saved_on_windows_gives_the_same_bits(changed):
    folder = changed("bert-dense", {})
    for path in folder.rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    assert np.array_equal(embed(folder), embed(tiny_encoder("bert-dense")))


def test_each_method_of_llm_needs_a_model_of_its_task():
    with LLM(tiny_encoder("bert")) as llm:
        assert llm.embed(TEXT).shape == (1, WIDTH)
        with pytest.raises(RequestError, match="does not generate"):
            llm.generate(TEXT)
        with pytest.raises(RequestError, match="does not rerank"):
            llm.rerank(QUERY, TEXTS)
        with pytest.raises(TypeError, match="no argument 'dimension'"):
            llm.embed(TEXT, dimension=3)
