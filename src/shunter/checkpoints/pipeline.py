"""The modules that a sentence-transformers folder puts after its transformer, as stored."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shunter.checkpoints.config import Config
from shunter.checkpoints.documents import read_objects
from shunter.errors import LoadError
from shunter.plan import Tensor

MODULES = "modules.json"
_SETTINGS, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
_CONFIG, _WEIGHTS, _PICKLE = "config.json", "model.safetensors", "pytorch_model.bin"
_CONFIGURED = ("Pooling", "Dense", "LogitScore")
_PACKAGE = "sentence_transformers."
"""Its classes have moved between releases, and kept their names."""


@dataclass(frozen=True, slots=True)
class Module:
    kind: str
    """The name of its class, such as "Pooling". That of another package's is qualified."""
    path: str = ""
    config: Config = field(default_factory=Config)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Pipeline:
    modules: Sequence[Module] = ()
    """In order, without the transformer itself."""
    settings: Config = field(default_factory=Config)
    """The prompts, and the kind of model."""
    transformer: Config = field(default_factory=Config)

    def __contains__(self, kind: str) -> bool:
        return any(module.kind == kind for module in self.modules)


def required(folder: Path, published: Collection[str]) -> list[str]:
    """The files that `modules.json` leads to, given those that could still be fetched."""
    if not (folder / MODULES).exists():
        return []
    own = (f"{path}/{name}" for _, path in _listed(folder) if path for name in (_CONFIG, _WEIGHTS))
    names = (_SETTINGS, TRANSFORMER, *own)
    return [name for name in names if name in published or (folder / name).exists()]


def read_pipeline(
    folder: Path, published: Collection[str], read_shard: Callable[[Path], dict[str, Tensor]]
) -> Pipeline:
    if not (folder / MODULES).exists():
        return Pipeline()
    present, modules = required(folder, published), []
    for kind, path in _listed(folder):
        if not path:
            modules += [] if kind == "Transformer" else [Module(kind)]
            continue
        weighted, pickle = f"{path}/{_WEIGHTS}" in present, f"{path}/{_PICKLE}"
        if not weighted and (pickle in published or (folder / pickle).exists()):
            raise LoadError(
                f"{folder / pickle} is a pickle, which Shunter never opens: save the model again "
                "with sentence-transformers, which now writes safetensors"
            )
        stored = Config.read(folder / path / _CONFIG, optional=kind not in _CONFIGURED)
        tensors = read_shard(folder / path / _WEIGHTS) if weighted else {}
        modules.append(Module(kind, path, Config(stored.values, f"{path}/{_CONFIG}"), tensors))
    settings = (Config.read(folder / name, optional=True) for name in (_SETTINGS, TRANSFORMER))
    return Pipeline(modules, *settings)


def _listed(folder: Path) -> Iterator[tuple[str, str]]:
    """Each module's kind and folder."""
    for index, values in enumerate(read_objects(folder / MODULES)):
        entry = Config(values, MODULES, f"{index}.")
        kind, path = entry.text("type"), entry.text("path", "")
        if path == ".." or Path(path).name != path or not path.isprintable():
            raise entry.error("path", f"is {path!r}, which is not a folder beside it")
        yield kind.rpartition(".")[2] if kind.startswith(_PACKAGE) else kind, path
