"""LoRA adapters as they are stored: PEFT's folders, and llama.cpp's GGUF files."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from shunter.checkpoints import chat_templates, folders, gguf_names
from shunter.checkpoints.config import Config
from shunter.checkpoints.gguf_file import read_gguf
from shunter.checkpoints.hub import Repository
from shunter.checkpoints.hub_names import parse_hub_name
from shunter.checkpoints.locations import existing_path
from shunter.checkpoints.safetensors import read_safetensors
from shunter.errors import LoadError
from shunter.plan import Lora, Tensor

_CONFIG, _WEIGHTS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TEMPLATES = ("tokenizer_config.json", *chat_templates.NAMES)
MERGE = "Merge the adapter with PEFT's merge_and_unload(), and serve the saved model"

_PEFT_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<end>[AB]))"
)
_GGUF_FACTOR = re.compile(r"(?P<module>.+)\.weight\.lora_(?P<side>[ab])")

_READ = ("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
_SHOWN_BY_TENSORS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "ensure_weight_tying", "target_modules_to_tie", "fan_in_fan_out"),
)
"""A's columns are the inputs and B's rows the outputs, however the model stores its matrix."""
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "runtime_config"),
    *("corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size", "unsloth_training_method", "unsloth_load_in_4bit"),
)
"""On the trained adapter, at least: they describe it, or its training."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")
"""The others, such as PiSSA and OLoRA, take the first factors out of the model's own weights."""


@dataclass(frozen=True, slots=True)
class StoredAdapter:
    loras: Mapping[str, Lora]
    """By their modules, as the file names them."""
    copies: Mapping[str, Tensor] = field(default_factory=dict)
    """Whole matrices, by module. PEFT saves the model's embedding and head if it adapts either."""
    architecture: str | None = None
    """Of a GGUF file, whose names and order of rows are llama.cpp's."""
    chat_template: str | None = None
    """Of the tokenizer that a trainer saved beside it."""

    def scaled(self, factor: float) -> "StoredAdapter":
        loras = {
            name: replace(each, scale=each.scale * factor) for name, each in self.loras.items()
        }
        return replace(self, loras=loras)


def locate_adapter(text: str) -> Path:
    """The folder or GGUF file that a path or a name on the hub means, downloaded if need be."""
    if path := existing_path(text):
        if path.is_dir():
            return _meant([path / name for name in _files(text, folders.names_in(path), "")])
        return path.parent if path.name in (_CONFIG, _WEIGHTS, _PICKLE) else path
    if not (name := parse_hub_name(text)) or existing_path(str(PurePosixPath(text).parent)):
        raise LoadError(f"{text} does not exist")
    if name.label:
        raise LoadError(f"{name} has a label: name an adapter's GGUF file in full")
    repository = Repository(name.repository, name.revision)
    for snapshot in repository.cached():
        with suppress(LoadError):  # Another commit may have it.
            files = [snapshot.folder / each for each in _files(text, snapshot.names, name.path)]
            if all(file.exists() for file in files):
                return _meant(files)
    snapshot = repository.ask()
    files = [snapshot.folder / each for each in _files(text, snapshot.names, name.path)]
    templates = {snapshot.folder / each for each in snapshot.names} & {
        _meant(files) / each for each in _TEMPLATES
    }
    snapshot.complete([*sorted(templates), *files])
    return _meant(files)


def read_adapter(path: Path) -> StoredAdapter:
    """It reads headers, and no weights."""
    return _read_peft(path) if path.is_dir() else _read_gguf(path)


def _files(text: str, names: Sequence[str], within: str) -> list[str]:
    """Those of the `names` that make up the adapter in a folder, or that a file stands for."""
    if gguf_names.is_gguf(within) and within in names:
        return [within]
    folder = PurePosixPath(within).parent if within in names else PurePosixPath(within)
    own = {PurePosixPath(name).name: name for name in names if PurePosixPath(name).parent == folder}
    if _CONFIG in own and _WEIGHTS in own:
        return [own[_CONFIG], own[_WEIGHTS]]
    if len(ggufs := sorted(filter(gguf_names.is_gguf, own))) > 1:
        raise LoadError(f"{text} holds several GGUF files; name one: {', '.join(ggufs)}")
    if ggufs:
        return [own[ggufs[0]]]
    if _PICKLE in own:
        raise LoadError(
            f"{text} has {_PICKLE}, a pickle, which Shunter never opens: "
            "save the adapter again with PEFT's save_pretrained(), which writes safetensors"
        )
    raise LoadError(f"{text} is not an adapter: it needs {_CONFIG} and {_WEIGHTS}, or a GGUF file")


def _meant(files: Sequence[Path]) -> Path:
    return files[0] if len(files) == 1 else files[0].parent


def _read_peft(folder: Path) -> StoredAdapter:
    _files(str(folder), folders.names_in(folder), "")
    config = Config.read(folder / _CONFIG)
    _refuse_variants(config)
    factors: dict[tuple[str, str], Tensor] = {}
    copies = {}
    for stored, tensor in read_safetensors(folder / _WEIGHTS).items():
        name = stored.removeprefix("base_model.model.")
        if factor := _PEFT_FACTOR.fullmatch(name):
            factors[factor["module"], (factor["side"] or factor["end"]).lower()] = tensor
        elif name.endswith(".weight") and len(tensor.shape) == 2:
            copies[name.removesuffix(".weight").removesuffix(".base_layer")] = tensor
        else:
            raise LoadError(f"tensor {stored} is not a factor of a LoRA. {MERGE}")

    ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
    loras = {}
    for module, (a, b) in _pairs(factors).items():
        key = _pattern_for(ranks, module)
        if a.shape[0] != (rank := ranks.count(key) if key else config.count("r")):
            raise LoadError(f"tensor {a.name} has rank {a.shape[0]}, but {_CONFIG} gives it {rank}")
        key = _pattern_for(alphas, module)
        alpha = alphas.number(key) if key else config.number("lora_alpha")
        divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
        loras[module] = Lora(a, b, alpha / divisor)
    return StoredAdapter(loras, copies, chat_template=chat_templates.read_template(folder))


def _refuse_variants(config: Config) -> None:
    """Each of PEFT's variants is off by default, so one that is added later is refused too."""
    config.only("peft_type", "LORA")
    if (start := config.values.get("init_lora_weights")) not in (None, *_PLAIN_STARTS):
        raise config.error(
            "init_lora_weights",
            f"is {start!r}, which also changes the model's own weights. Save the adapter with "
            "PEFT's path_initial_model_for_weight_conversion, or merge it",
        )
    for key, value in config.values.items():
        if value and key not in (*_READ, *_SHOWN_BY_TENSORS, *_WITHOUT_EFFECT):
            raise config.error(key, f"is set, and Shunter applies only plain LoRA. {MERGE}")


def _pattern_for(patterns: Config, module: str) -> str | None:
    """The first that matches the end of the module's name, from a dot on."""
    for key in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({key})", module):
                return key
        except re.error as error:
            raise patterns.error(key, f"is not a regular expression: {error.msg}") from None
    return None


def _read_gguf(path: Path) -> StoredAdapter:
    file = read_gguf(path)
    if file.metadata.text("general.type", "model") != "adapter":
        raise LoadError(f"{path} is not an adapter")
    own = file.metadata.under("adapter")
    own.only("type", "lora")
    if "alora.invocation_tokens" in own:
        raise own.error("alora.invocation_tokens", "is set, and Shunter applies only plain LoRA")
    factors = {}
    for name, tensor in file.tensors.items():
        if not (factor := _GGUF_FACTOR.fullmatch(name)):
            raise LoadError(f"tensor {name} is not a factor of a LoRA")
        if name == "token_embd.weight.lora_a":  # The converter gives it a row for each token.
            tensor = Tensor.of(tensor.floats().T, name)
        factors[factor["module"], factor["side"]] = tensor
    alpha = own.number("lora.alpha", 0)
    loras = {
        module: Lora(a, b, alpha / a.shape[0] if alpha else 1.0)
        for module, (a, b) in _pairs(factors).items()
    }
    return StoredAdapter(loras, architecture=file.metadata.text("general.architecture"))


def _pairs(factors: Mapping[tuple[str, str], Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    if not factors:
        raise LoadError("it holds no LoRA")
    for (module, side), tensor in factors.items():
        if (module, other := "b" if side == "a" else "a") not in factors:
            raise LoadError(f"tensor {tensor.name} has no {other.upper()} beside it")
        if not (tensor.dtype.floating or tensor.dtype.quantised):
            raise LoadError(f"tensor {tensor.name} holds {tensor.dtype.name}, not real numbers")
    pairs = {module: (factors[module, "a"], factors[module, "b"]) for module, _ in factors}
    for module, (a, b) in pairs.items():
        if {len(a.shape), len(b.shape)} != {2} or a.shape[0] != b.shape[1] or not a.size * b.size:
            shapes = f"{list(a.shape)} and {list(b.shape)}"
            raise LoadError(f"the factors of {module} are {shapes}, not two matrices of one rank")
    return pairs
