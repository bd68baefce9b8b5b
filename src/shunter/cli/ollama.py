"""Ollama's commands that Shunter lacks, and what to do instead."""

from shunter.errors import ShunterError

_ADVICE = {
    "ls": "use `shunter list`",
    "ps": "nothing runs in the background. A server lists its models at GET /v1/models",
    "stop": (
        "Ctrl-C or SIGTERM ends a server. One with several models unloads one at "
        "POST /models/unload, or after --idle-seconds"
    ),
    "rm": (
        "models are in the Hugging Face cache, which other programs share. "
        "`hf cache rm model/OWNER/NAME` removes a repository, with all its files"
    ),
    "show": "`shunter verify MODEL` describes a model, and `shunter pull MODEL` says if it fits",
    "create": "there is no Modelfile. Serve a GGUF file or a folder as it is, with flags",
    "cp": "`shunter serve MODEL --alias NAME` gives a model another name",
    "push": "`hf upload` publishes a model",
}


def refuse_ollama_command(name: str | None) -> None:
    if name in _ADVICE:
        raise ShunterError(f"there is no `shunter {name}`: {_ADVICE[name]}")
