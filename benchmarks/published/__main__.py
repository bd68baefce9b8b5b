"""Reports on the published vocabularies and chat templates in llama.cpp's source tree.

    python -m benchmarks.published LLAMA_CPP_TREE [--llama-tokenize PATH]

The exit status is 1 if a vocabulary or a template fails.
"""

import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.published import templates, vocabularies


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument(
        "--llama-tokenize",
        type=Path,
        metavar="PATH",
        help="built from that tree, to compare every pre-tokenizer and vocabulary with it",
    )
    options = parser.parse_args()
    if not (options.tree / "models").is_dir():
        parser.error(f"{options.tree} is not llama.cpp's source tree: it has no models folder")
    passed = vocabularies.report(options.tree, options.llama_tokenize)
    print()
    sys.exit(not (templates.report(options.tree) and passed))


if __name__ == "__main__":
    main()
