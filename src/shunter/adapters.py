"""The LoRA adapters that a runtime holds, and what a request's `model` means among them."""

import gc
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

from shunter.backends.base import Program
from shunter.backends.cpu import host
from shunter.backends.cpu.adapters import most_bytes
from shunter.backends.step import LoadedAdapter
from shunter.checkpoints import Checkpoint, LoadReport
from shunter.checkpoints.adapters import locate_adapter, read_adapter
from shunter.checkpoints.locations import user_path
from shunter.errors import LoadError, RequestError
from shunter.models import Model
from shunter.models.adapters import fit_adapter
from shunter.plan import Adapter
from shunter.settings import Settings

log = logging.getLogger(__name__)

MAX_ADAPTERS = 1024
MAX_NAME_LENGTH = 256
FOLDER_BYTES = 256 << 20
"""What `--memory-mb` sets aside for the adapters that requests load from `--lora-dir`."""
UNNAMED = (None, "", "default")
"""vllm-i64's SDK sends the last where its caller names no model."""


class AdapterFiles:
    """Reads adapters for one model. Those of the settings come first, to fail before it loads."""

    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, model: Model, report: LoadReport
    ) -> None:
        self._base = checkpoint, model, report
        self.folder = user_path(settings.lora_dir).resolve() if settings.lora_dir else None
        if self.folder and not self.folder.is_dir():
            raise LoadError(f"--lora-dir: {settings.lora_dir} is not a folder")
        self.at_start: dict[str, Adapter] = {}
        self._paths: dict[str, Path] = {}
        for name, source in settings.lora_modules.items():
            with _blaming(name):
                _check_name(name)
                self._paths[source] = locate_adapter(source)
                self.at_start[name] = self.read(source)
        self.nbytes = sum(map(most_bytes, self.at_start.values()))
        self.bounded = settings.memory_mb is not None
        """Whether `nbytes` is all that adapters may ever take."""
        if self.bounded and self.folder:
            self.nbytes += FOLDER_BYTES

    def read(self, source: str, scaling: float = 1.0) -> Adapter:
        """The `source` is one that the settings name, or else a path within their folder."""
        stored = read_adapter(self._paths.get(source) or self._within_folder(source))
        adapter = fit_adapter(stored.scaled(scaling), *self._base)
        if stored.chat_template and stored.chat_template.strip() != self._chat_template:
            log.warning(
                "%s has a chat template that is not the model's. If it was trained with that one, "
                "chats need it as --chat-template",
                source,
            )
        return adapter

    @cached_property
    def _chat_template(self) -> str:
        checkpoint, *_ = self._base
        return (checkpoint.vocabulary().chat_template or "").strip()

    def _within_folder(self, source: str) -> Path:
        """The refusal is the same whether or not anything lies outside."""
        if self.folder and source.isprintable():
            path = Path(os.path.realpath(self.folder / source))
            if path.is_relative_to(self.folder):
                if not os.path.exists(path):  # noqa: PTH110 (pathlib's raises for a long name)
                    raise LoadError(f"{source} does not exist")
                return locate_adapter(str(path))
        raise RequestError(
            "A request can load only a path that --lora-modules names, or one within --lora-dir.",
            param="path",
            code="path_not_allowed",
        )


@dataclass(frozen=True, slots=True)
class Entry:
    id: int
    adapter: LoadedAdapter


class Adapters:
    """Safe to share between threads.

    A request holds its adapter, so one that is unloaded or replaced stays until its last ends.
    """

    def __init__(self, files: AdapterFiles, program: Program, base_name: str) -> None:
        self.enabled = bool(files.at_start or files.folder)
        self.entries: Mapping[str, Entry] = {}
        """By name. Replaced and never changed, so that reading takes no lock."""
        self._base_names: tuple[str, ...] = (base_name,)
        self._takes_any_name = False
        self._files = files
        self._program = program
        # The KV pool looks free until it is used, so free memory alone would be no limit.
        spare = host.free_memory() - program.promised_bytes - files.nbytes
        self._room = files.nbytes + (0 if files.bounded else max(spare, 0) // 2)
        self._sizes = WeakKeyDictionary[LoadedAdapter, int]()
        """Of all that are in memory, also those that only a request still holds."""
        self._changing = threading.Lock()
        for id_, (name, adapter) in enumerate(files.at_start.items(), 1):
            with _blaming(name):
                self._add(id_, name, adapter)

    def serve_as(self, *base_names: str) -> None:
        """A server that can have no adapter has one model, which clients may call anything."""
        if taken := self.entries.keys() & base_names:
            raise LoadError(f"adapter {min(taken)}: that is the model's own name")
        self._base_names, self._takes_any_name = base_names, not self.enabled

    def find(self, model: object) -> LoadedAdapter | None:
        """None is the model itself."""
        if self._takes_any_name or model in (*UNNAMED, *self._base_names):
            return None
        entries = self.entries
        if isinstance(model, str) and model in entries:
            return entries[model].adapter
        raise self.unknown_model()

    def unknown_model(self) -> RequestError:
        names = ", ".join([*self._base_names, *self.entries])
        message = f"There is no such model. The choice is {names}."
        return RequestError(message, param="model", code="model_not_found")

    def load(self, id_: int, name: str, source: str, scaling: float) -> None:
        """It takes the place of an adapter with the same id, unless it fails."""
        with self._changing:
            _check_name(name)
            others = self._without(id_)
            if name in self._base_names or name in others:
                raise LoadError(f"another model is called {name}")
            self._add(id_, name, self._files.read(source, scaling))

    def unload(self, id_: int) -> bool:
        """False if there is none with that id."""
        with self._changing:
            if not (gone := self.entries.keys() - (kept := self._without(id_)).keys()):
                return False
            self.entries = kept
            _free_unused()
            log.info("Adapter %s is unloaded", *gone)
            return True

    def _add(self, id_: int, name: str, adapter: Adapter) -> None:
        if len(others := self._without(id_)) >= MAX_ADAPTERS:
            raise LoadError(f"at most {MAX_ADAPTERS} adapters can be loaded at once")
        if (size := most_bytes(adapter)) > self._room_for(id_):
            _free_unused()
            if size > (left := max(self._room_for(id_), 0)):
                raise LoadError(f"it needs {size >> 20} MB, and {left >> 20} are left for adapters")
        loaded = LoadedAdapter(name, adapter.digest, self._program.load_adapter(adapter))
        self._sizes[loaded] = size
        self.entries = others | {name: Entry(id_, loaded)}
        log.info("Adapter %s is loaded, with id %d", name, id_)

    def _room_for(self, id_: int) -> int:
        replaced = [entry.adapter for entry in self.entries.values() if entry.id == id_]
        return self._room - sum(size for each, size in self._sizes.items() if each not in replaced)

    def _without(self, id_: int) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if entry.id != id_}


def _free_unused() -> None:
    """A stream that has ended leaves its adapter in a cycle, which an idle server would keep."""
    gc.collect()


def _check_name(name: str) -> None:
    if name in UNNAMED:
        raise LoadError(f"an adapter cannot be called {name!r}, which means the model itself")
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise LoadError(f"an adapter's name is at most {MAX_NAME_LENGTH} printable characters")


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"adapter {name}: {error}") from None
