"""Against the logits, routes and continuations of the authors' own code."""

import json
from array import array

import numpy as np
import pytest
from safetensors.numpy import load_file

from shunter import runtime
from shunter.backends.step import BLOCK_SIZE, Readout, Segment
from shunter.checkpoints import dummy_checkpoint, open_checkpoint
from shunter.engine.request import Request
from shunter.errors import LoadError
from shunter.models import build_model, load_model
from shunter.plan import Tensor
from shunter.sampling import Sampling
from shunter.settings import BackendChoice, Settings
from tests.support.models import BACKENDS, DATA, edited, logits, running

ROOT = DATA / "token-routed"
ROUTED = ("tiny-tr-hash", "tiny-tr-moe")
ALL = (*ROUTED, "tiny-dense")


def expected(name):
    document = json.loads((ROOT / name / "expected.json").read_text())
    return document, load_file(ROOT / name / "expected.safetensors")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ALL)
def test_logits_match_at_every_position(name, backend):
    document, tensors = expected(name)
    cases = document["cases"]
    ours = logits(ROOT / name, backend, [tensors[f"{case}.input_ids"] for case in cases])
    for case, rows in zip(cases, ours, strict=True):
        np.testing.assert_allclose(rows, tensors[f"{case}.logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ALL)
def test_greedy_continuations_match(name, backend):
    cases = expected(name)[0]["cases"].values()
    stop_tokens = open_checkpoint(ROOT / name).vocabulary().stop_tokens
    greedy = Sampling(temperature=0)
    requests = [
        Request(case["prompt_ids"], len(case["greedy_ids"]), greedy, stop_tokens=stop_tokens)
        for case in cases
    ]
    with running(ROOT / name, backend) as engine:
        updates = engine.complete(requests)
    assert [(list(update.tokens), update.finish) for update in updates] == [
        (case["greedy_ids"], case["finish_reason"]) for case in cases
    ]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ROUTED)
def test_routes_match(name, backend):
    document, tensors = expected(name)
    started = runtime.start(Settings(str(ROOT / name), backend=BackendChoice(backend)))
    try:
        for case in document["cases"]:
            tokens = array("i", tensors[f"{case}.input_ids"].tolist())
            blocks = array("i", range(len(tokens) // BLOCK_SIZE + 1))
            whole = Segment(tokens, 0, len(tokens), len(tokens), blocks, readout=Readout.LOGITS)
            routes = started.program.run([whole]).routes
            np.testing.assert_array_equal(routes.swapaxes(0, 1), tensors[f"{case}.routes"])
    finally:
        started.engine.close()


@pytest.mark.parametrize("name", ALL)
def test_tokenizer_adds_neither_start_nor_end(name):
    tokenizer = open_checkpoint(ROOT / name).vocabulary().tokenizer
    for case in expected(name)[0]["tokenizer"]:
        assert tokenizer.encode(case["text"]).ids == case["ids"]


@pytest.mark.parametrize(
    ("name", "count"),
    [("tr-hash-moe-500m", 492_097_536), ("tr-moe-306", 306_486_564), ("dense-306", 306_486_528)],
)
def test_catalogue_dimensions_give_the_published_parameter_count(name, count):
    assert build_model(dummy_checkpoint(name)).parameter_count == count


def test_family_defaults_win_over_the_generation_config():
    model = build_model(open_checkpoint(ROOT / "tiny-tr-hash"))
    assert model.task.sampling == {
        "max_tokens": 256,
        "temperature": 0.8,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
    }
    assert model.card.architecture == "token-routed"


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": None},
        {"top_k": None, "num_experts_per_tok": None},
        {"shared_intermediate_size": 0},
        {"mlp_type": None, "rms_norm_eps": None},
        {"model_type": None},
        {"model_type": "complexity-deep", "architectures": None},
        {"use_mu_guidance": True, "disable_mu_guidance": True},
    ],
    ids=str,
)
def test_other_token_pieces_of_a_config_give_the_same_model(settings, tmp_path):
    _, tensors = expected("tiny-tr-hash")
    folder = edited(ROOT / "tiny-tr-hash", tmp_path, settings)
    (ours,) = logits(folder, "cpu", [tensors["short.input_ids"]])
    np.testing.assert_allclose(ours, tensors["short.logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_type", "mla"),
        ("hidden_act", "gelu"),
        ("rope_fraction", 0.5),
        ("sliding_window", 128),
        ("routed_output_scale_last_layer", 2.0),
        ("learn_hash_channel_modulation", True),
        ("use_mu_guidance", True),
    ],
)
def test_unsupported_feature_is_refused_by_its_key(key, value, tmp_path):
    with pytest.raises(LoadError, match=key):
        build_model(open_checkpoint(edited(ROOT / "tiny-tr-hash", tmp_path, {key: value})))


TABLE = "layers.1.mlp.topk_token_to_expert"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, r"layers\.1\.mlp\.token_to_expert is missing"),
        (np.full((2, 512), 4), "holds 4, outside 0 to 3"),
        (np.full((2, 512), -1), "holds -1, outside"),
        (np.zeros((2, 512), np.float32), "not integers"),
    ],
)
def test_bad_routing_table_is_refused(table, message, tmp_path):
    tensors = {TABLE: None if table is None else Tensor.of(table)}
    with pytest.raises(LoadError, match=message):
        build_model(open_checkpoint(edited(ROOT / "tiny-tr-hash", tmp_path, tensors=tensors)))


def test_redundant_tensors_are_skipped_and_reported(tmp_path):
    names = ("layers.0.mlp.fused_route_codes", "layers.0.mlp.token_to_expert", "lm_head.weight")
    extras = {name: Tensor.of(np.zeros(512, np.int32)) for name in names}
    extras["lm_head.weight"] = open_checkpoint(ROOT / "tiny-tr-hash").tensors["embed_tokens.weight"]
    _, report = load_model(open_checkpoint(edited(ROOT / "tiny-tr-hash", tmp_path, tensors=extras)))
    assert report.skipped == names


def test_tied_head_that_is_no_copy_is_refused(tmp_path):
    table = open_checkpoint(ROOT / "tiny-tr-hash").tensors["embed_tokens.weight"]
    head = {"lm_head.weight": table.take(np.arange(512)[::-1])}
    with pytest.raises(LoadError, match=r"lm_head\.weight is not a copy"):
        build_model(open_checkpoint(edited(ROOT / "tiny-tr-hash", tmp_path, tensors=head)))
