"""`FUZZ_SECONDS` sets the processor time for each parser, and `FUZZ_SEED` picks the inputs."""

import os
import subprocess
import sys

import pytest

from tests.fuzz.targets import TARGETS

SECONDS = os.environ.get("FUZZ_SECONDS", "0.5")
SEED = os.environ.get("FUZZ_SEED", "0")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_neither_crashes_nor_hangs_a_parser(name, tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.fuzz.fuzzer", name, SECONDS, SEED, tmp_path]
    fuzzer = subprocess.run(command, cwd=pytestconfig.rootpath)
    assert fuzzer.returncode == 0, f"the inputs are in {tmp_path}"
