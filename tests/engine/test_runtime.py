"""What starting a model makes of its settings."""

from collections import defaultdict
from dataclasses import replace

import pytest

from shunter import arithmetic, runtime
from shunter.engine import Request
from shunter.errors import LoadError
from shunter.settings import BackendChoice, KvPrecision, Precision, Settings, Speculation, Streaming
from tests.monarch.checkpoints import FOLDER
from tests.support.models import running, tiny_model
from tests.vision.tiny import tiny_vision_model


def fingerprint(model, **settings):
    started = runtime.start(Settings(str(model), **{"backend": BackendChoice.CPU} | settings))
    started.engine.close()
    return started.fingerprint


@pytest.mark.parametrize(
    "package", ["shunter", "tokenizers", "jinja2", "llguidance", "numpy", "pillow"]
)
def test_the_fingerprint_follows_only_the_libraries_that_shape_an_answer(package, monkeypatch):
    def under(release):
        monkeypatch.setattr(runtime, "version", defaultdict(str, {package: release}).__getitem__)
        return fingerprint(tiny_vision_model("idefics3"))

    assert under("1.0") == under("1.0")
    assert (under("1.0") == under("2.0")) == (package in ("shunter", "numpy"))


def test_the_fingerprint_follows_the_version_of_the_arithmetic(monkeypatch):
    before = fingerprint(tiny_model("llama"))
    monkeypatch.setattr(arithmetic, "VERSION", arithmetic.VERSION + 1)
    assert fingerprint(tiny_model("llama")) != before


@pytest.mark.parametrize(
    ("model", "settings", "unused"),
    [
        ("llama", {"draft": 3, "chunk_size": 8}, []),
        ("llama", {"draft": 3, "speculative": Speculation.OFF}, ["--draft"]),
        ("llama", {"truncate_state": True}, ["--truncate-state"]),
        ("qwen3.5", {}, []),
        ("qwen3.5", {"draft": 3}, []),
        ("qwen3.5", {"draft": 3, "backend": BackendChoice.TORCH}, ["--draft"]),
        ("llama", {"draft_model": "unread", "speculative": Speculation.NGRAM}, ["--draft-model"]),
        ("llama", {"draft_model": "unread", "draft": 0}, ["--draft-model"]),
        ("monarch", {"chunk_size": 8}, ["--chunk-size"]),
        ("llama", {"allowed_media_domains": ("images.test",)}, ["--allowed-media-domains"]),
    ],
)
def test_a_setting_that_the_model_cannot_use_says_so(model, settings, unused, caplog):
    fingerprint(FOLDER / "tiny-monarch" if model == "monarch" else tiny_model(model), **settings)
    assert [line.split()[0] for line in caplog.messages if "has no effect" in line] == unused


@pytest.mark.parametrize("model", ["llama", "mistral", "gpt-oss"])
def test_a_small_pool_shortens_the_context(model):
    with running(tiny_model(model), "cpu", max_kv_blocks=2) as engine:
        assert engine.context == 32
        assert len(engine.complete([Request([1], 31)])[0].tokens) == 31


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_batch_size", 0), ("max_model_len", -1), ("max_kv_blocks", -1), ("max_snapshots", 0)],
)
def test_a_size_at_which_nothing_could_run_is_refused(name, value):
    with pytest.raises(LoadError, match=f"{name} must be positive"):
        fingerprint(tiny_model("llama"), **{name: value})


def test_the_runtime_holds_the_settings_that_took_effect():
    asked = Settings(str(tiny_model("qwen3.5")), max_kv_blocks=4, streaming=Streaming(io_threads=1))
    started = runtime.start(asked)
    started.engine.close()
    changes = {"dtype": Precision.FLOAT16, "max_model_len": 64, "chunk_size": 512}
    changes |= {"max_batch_size": 32, "max_snapshots": 256}
    assert started.settings == replace(asked, **changes, streaming=Streaming())


def test_the_fingerprint_shows_longrope_s_factors_in_any_window():
    model = tiny_model("phi4-mini")
    short, long = (fingerprint(model, max_kv_blocks=1, max_model_len=n) for n in (None, 1024))
    assert short != long


@pytest.mark.parametrize(
    ("model", "asked", "reason"),
    [
        ("llama", {}, None),
        ("llama", {"dtype": Precision.FLOAT32}, "the model runs in float32"),
        ("llama", {"backend": BackendChoice.TORCH}, "the torch back end does not quantise"),
        ("deepseek-v4", {}, "this model has no dense attention"),
    ],
)
def test_int8_kv_takes_effect_or_says_why_not(caplog, model, asked, reason):
    def identity(settings):
        loaded = runtime.start(settings)
        loaded.engine.close()
        return loaded.fingerprint

    narrow = Settings(str(tiny_model(model)), **{"kv_cache_dtype": KvPrecision.INT8, **asked})
    changed = identity(narrow) != identity(replace(narrow, kv_cache_dtype=KvPrecision.AUTO))
    assert changed == (reason is None)
    assert (f"--kv-cache-dtype has no effect: {reason or ''}" in caplog.text) == (not changed)
