"""The ways in which people write down something on the hub."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

_NAME = re.compile(
    r"""
    (?P<host> (?:https?://)? (?:www\.)? (?:huggingface|hf)\.co/ | hf:// )?
    (?P<repository> \w[\w.-]* / [\w.-]+ )
    (?: (?: /tree/ | /blob/ | /resolve/ | @ ) (?P<revision> (?:refs/pr/)? [^/:?#]+ ) )?
    (?: / (?P<path> [^:?#]* ) )?
    (?: : (?P<label> [\w.+-]+ ) )?
    (?: \? (?P<query> [^#]* ) )?
    (?: \# .* )?
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True, slots=True)
class HubName:
    repository: str
    revision: str | None = None
    """None is the main branch."""
    path: str = ""
    """A file or a folder within the repository."""
    label: str | None = None
    """A GGUF file's quantisation, such as `Q4_K_M`."""

    def __str__(self) -> str:
        parts = zip("@/:", (self.revision, self.path, self.label), strict=True)
        return self.repository + "".join(mark + part for mark, part in parts if part)


def parse_hub_name(text: str) -> HubName | None:
    """None for what can only be a path, a catalogue name or another site's URL."""
    match = _NAME.fullmatch(text.strip())
    if not match or (match[0] == match["repository"] and match[0].endswith(".gguf")):
        return None
    # A page that shows a file's details keeps its own address, and names the file in the query.
    shown = parse_qs(match["query"] or "").get("show_file_info")
    path = shown[0] if shown else unquote(match["path"] or "")
    revision, label = unquote(match["revision"] or "main"), match["label"]
    return HubName(
        match["repository"],
        None if revision == "main" else revision,
        path.strip("/"),
        None if label == "latest" else label,  # Ollama's word for no label.
    )
