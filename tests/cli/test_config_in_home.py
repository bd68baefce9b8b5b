"""A shell leaves the `~` of `--config=~/x.yaml` and of a quoted variable to the program."""

from pathlib import Path

import pytest

from shunter.cli.config_file import read_config
from shunter.errors import ShunterError


def test_relative_paths_start_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "models.yaml").write_text("model: ./small.gguf\n")
    assert read_config(Path("~/models.yaml")).folder == tmp_path


def test_an_unknown_user_is_a_missing_file():
    with pytest.raises(ShunterError, match="cannot be used: No such file"):
        read_config(Path("~no-such-user/models.yaml"))
