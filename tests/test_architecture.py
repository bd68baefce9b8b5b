import pkgutil
import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()


def test_the_trace_of_a_request_has_ten_steps_and_names_only_what_exists():
    steps = re.findall(r"^\d+\. (.*)", PAGE.partition("## One request")[2].partition("##")[0], re.M)
    assert len(steps) == 10
    for name in re.findall(r"`(.*?)`", " ".join(steps)):
        assert pkgutil.resolve_name(f"shunter.{name}")
