"""The tiny Vela packages, and the answers that the original runtime gave on them."""

import json
from contextlib import contextmanager

import pytest

from shunter import runtime
from shunter.decisions import Decider
from shunter.settings import BackendChoice, Settings
from tests.support.models import DATA

PACKAGES = {member: DATA / "vela" / f"tiny-{member}" for member in ("unified", "decoder")}
NAMES = {"unified": "vllm-sr/Vela-2.0-0.3B", "decoder": "tiny/Vela-2.0-decoder"}
CUTTING = {
    "unified": {"long-unread-part-cut": "context", "long-two-parts-cut": "user"},
    "decoder": {
        "long-unread-part-cut": "context",
        "long-two-parts-cut": "user",
        "long-one-part": "user",
    },
}
"""The cases in which the original left some of the state unread, by its traces, and which part."""


def cases(member, status=None):
    everything = json.loads((DATA / "vela" / "cases.json").read_text())["cases"]
    return {
        case["name"]: case
        for case in everything
        if case["member"] == f"vela2-{member}" and status in (None, case["status"])
    }


@contextmanager
def deciding(member, backend="cpu", package=None, **settings):
    """A decider at the default precision, and its engine."""
    package = str(package or PACKAGES[member])
    if backend == "torch":  # More threads only wait for each other at this size.
        settings["threads"] = 1
    started = runtime.start(
        Settings(package, pins="none", backend=BackendChoice(backend), **settings)
    )
    try:
        yield Decider(started, NAMES[member]), started.engine
    finally:
        started.engine.close()


def query(member, state, **questions):
    return {"model": NAMES[member], "state": state, "questions": questions}


def assert_matches(actual, expected, where):
    """Floats within 1e-4. All else is equal, the order of keys too."""
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_matches(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_matches(*pair, f"{where}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1e-4), where
    else:
        assert actual == expected, where
