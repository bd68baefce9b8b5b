"""The pins, as far as they can be checked offline. `make test-pins` asks the index."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

TRITON_OF_TORCH = {"2.13.0": "3.7.1"}
"""What PyPI's Linux wheels of torch require. A CPU build says nothing, and so hides a conflict."""


def by_name(lines):
    requirements = (Requirement(line) for line in lines if line and not line.startswith("#"))
    return {each.name: each for each in requirements}


DEVELOPMENT = by_name((ROOT / "requirements-dev.txt").read_text().splitlines())


def pinned(name):
    (specifier,) = DEVELOPMENT[name].specifier
    assert specifier.operator == "=="
    return specifier.version


def test_triton_is_the_release_that_torch_requires():
    assert pinned("triton") == TRITON_OF_TORCH[pinned("torch")]


def test_the_cuda_extra_admits_the_tested_releases_and_no_other_minor_release():
    for name, requirement in by_name(PROJECT["optional-dependencies"]["cuda"]).items():
        tested = Version(pinned(name))
        near = [f"{tested.major}.{tested.minor + step}.{tested.micro}" for step in (-1, 0, 1)]
        assert list(requirement.specifier.filter(near)) == [str(tested)]
        assert requirement.marker == DEVELOPMENT[name].marker


def test_triton_is_asked_for_only_where_it_has_wheels():
    marker = DEVELOPMENT["triton"].marker
    assert [marker.evaluate({"sys_platform": name}) for name in ("linux", "darwin")] == [
        True,
        False,
    ]
