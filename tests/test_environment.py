from pathlib import Path

import shunter


def test_one_module_reads_the_environment():
    root = Path(shunter.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.py")}
    readers = [name for name, text in sources.items() if "os.environ" in text or "getenv" in text]
    assert readers == ["environment.py"]
