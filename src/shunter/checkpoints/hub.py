"""Repositories of the Hugging Face hub, and their local cache."""

from __future__ import annotations

import errno
import glob
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import RepoFile, constants, errors
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils.tqdm import tqdm

from shunter.checkpoints import transfer
from shunter.checkpoints.transfer import Blob
from shunter.errors import LoadError
from shunter.progress import in_units

log = logging.getLogger(__name__)

BRIEF_SECONDS = 3
"""How long a model that can start anyway waits for a hub that does not answer."""

WEIGHTS = (".safetensors", ".jld2", ".gguf")


class HubError(LoadError):
    """The hub did not give what was asked for. It says nothing of the files themselves."""


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    revision: str | None = None

    def cached(self) -> list[Snapshot]:
        """The commits from which something was downloaded. It touches no network.

        The revision's own comes first. Any download moves the main branch and leaves the earlier
        files behind, so the commits that no branch or tag claims follow, newest first.
        """
        with self.explained():
            refs = self._storage / "refs"
            commits = {name: (refs / name).read_text().strip() for name in _files_under(refs)}
            folders = {path.name: path for path in self._storage.glob("snapshots/*/")}
            wanted = [commits.get(self.revision or "main", self.revision or "")]
            if self.revision is None and "main" in commits:
                unclaimed = folders.keys() - commits.values()
                wanted += sorted(unclaimed, key=lambda each: -folders[each].stat().st_mtime_ns)
            return [self._cached(folders[commit]) for commit in wanted if commit in folders]

    def ask(self, timeout: float | None = None) -> Snapshot:
        """What the hub has now. The cache stays as it is until something is downloaded."""
        with self.explained("the hub cannot be reached"):
            # `list_repo_files` would retry for many seconds where there is no network.
            about = huggingface_hub.model_info(self.name, revision=self.revision, timeout=timeout)
        names = [file.rfilename for file in about.siblings or ()]
        return Snapshot(self, self._storage / "snapshots" / str(about.sha), names)

    def download(self, names: Iterable[str], *, quietly: bool = True) -> None:
        """Leaves the list of the repository's files in the cache too."""
        patterns = [glob.escape(name) for name in names]
        with self.explained():
            huggingface_hub.snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=patterns,
                tqdm_class=_NoBar if quietly else None,
            )

    def download_list(self) -> None:
        """The library warns of a download of no files, which is the only way to store the list."""
        verbosity = huggingface_hub.logging.get_verbosity()
        huggingface_hub.logging.set_verbosity(logging.ERROR)
        try:
            self.download([])
        finally:
            huggingface_hub.logging.set_verbosity(verbosity)

    @contextmanager
    def explained(self, failure: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Transport errors belong to whichever client the hub uses.
            raise HubError(self._explain(error, failure)) from error

    @property
    def _storage(self) -> Path:
        cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        return cache / f"models--{self.name.replace('/', '--')}"

    def _cached(self, folder: Path) -> Snapshot:
        # A cached commit is completed and never updated, so that answers do not drift.
        held = replace(self, revision=folder.name)
        with suppress(errors.CachedRepoTreeNotFoundError):
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=folder.name)
            return Snapshot(held, folder, [file.path for file in files])
        return Snapshot(held, folder, _files_under(folder), listed=False)

    def _explain(self, error: BaseException, failure: str = "") -> str:
        match error:
            case errors.GatedRepoError():
                return f"{self.name} is gated: accept its terms on the hub, then set HF_TOKEN"
            case errors.RepositoryNotFoundError() | errors.HFValidationError():
                return (
                    f"{self.name} is neither a path nor a model on the hub "
                    "(a private one needs HF_TOKEN)"
                )
            case errors.RevisionNotFoundError():
                return f"{self.name} has no revision {self.revision}"
            case errors.HfHubHTTPError():
                return f"the hub answered {error.response.status_code} when asked for {self.name}"
            case errors.LocalEntryNotFoundError(__cause__=errors.HfHubHTTPError() as refusal):
                return self._explain(refusal)
            case OSError(strerror=str(reason), filename=str(path)):
                return f"cannot store {self.name} at {path}: {reason}"
            case OSError(errno=errno.ENOSPC | errno.EDQUOT):
                return f"cannot store {self.name} in {self._storage.parent}: {error.strerror}"
            case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
                return f"{self.name} has not been downloaded, and the hub cannot be reached"
        reason = str(error).partition("\n")[0] or type(error).__name__
        failure = failure or f"downloading {self.name} failed"
        return f"{failure}: {reason}"


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One commit. Its files are known by the paths that they have, or will have, in the cache."""

    repository: Repository
    folder: Path
    names: Sequence[str]
    listed: bool = True
    """Otherwise the cache was filled file by file, and `names` are only those that it has."""

    def with_list(self) -> Snapshot:
        """Only the list can tell a file that a model lacks from one that was never downloaded."""
        try:
            listed = self.repository.ask(BRIEF_SECONDS)
        except HubError:
            log.warning(
                "The cached files of %s are used as they are: the hub cannot be asked for others",
                self.repository.name,
            )
            return self
        listed.record()
        return listed

    def record(self) -> None:
        """Lets the next start find files that are cached already without asking the hub.

        Only a download stores the list of files, and the commit that a branch or tag stands for.
        """
        if present := next((name for name in self.names if (self.folder / name).exists()), None):
            with suppress(HubError):
                self.repository.download([present])

    def complete(self, paths: Iterable[Path]) -> None:
        """Downloads those that the cache lacks."""
        if missing := [path for path in paths if not path.exists()]:
            for name in map(self.name_of, missing):
                if self.listed and name not in self.names:
                    raise LoadError(f"{self.repository.name} has no {name}")
            begun = self.folder.exists()
            try:
                # Where there is no network, asking fails sooner. A branch can also move between
                # one download and the next, such as a model's and its projector's.
                moved = self.repository.ask().folder != self.folder
                held = replace(self.repository, revision=self.folder.name)
                self._download(held if moved else self.repository, missing)
            except HubError as error:
                if not begun:
                    raise
                raise HubError(f"{missing[0]} is missing: {error}") from error

    def blobs(self, paths: Iterable[Path]) -> list[Blob]:
        """Where each will be stored, and its size. It asks the hub."""
        name, commit = self.repository.name, self.folder.name
        with self.repository.explained():
            tree = huggingface_hub.list_repo_tree(name, revision=commit, recursive=True)
            files = {each.path: each for each in tree if isinstance(each, RepoFile)}
        wanted = (files[each] for each in map(self.name_of, paths) if each in files)
        return [self._blob(file) for file in wanted]

    def cached_blobs(self) -> dict[Path, Blob]:
        """Of all files, as far as the cached list knows them: by their sizes and partial files."""
        if not self.listed:
            return {}
        files = huggingface_hub.get_cached_repo_tree(
            self.repository.name, revision=self.folder.name
        )
        return {self.folder / file.path: self._blob(file) for file in files}

    def require_disk(self, blobs: Sequence[Blob]) -> None:
        needed = sum(blob.size - blob.stored for blob in blobs)
        cache = self.folder.parents[2]
        nearest = next(each for each in (cache, *cache.parents) if each.exists())
        if needed > (free := shutil.disk_usage(nearest).free):
            raise LoadError(
                f"{self.repository.name} needs {in_units(needed)} of disk, and {cache} has "
                f"{in_units(free)} free: make room, or set HF_HOME to a larger disk"
            )

    def _blob(self, file: RepoFile) -> Blob:
        url = huggingface_hub.hf_hub_url(self.repository.name, file.path, revision=self.folder.name)
        digest = file.lfs.sha256 if file.lfs else file.blob_id
        blobs = self.folder.parents[1] / "blobs"
        # The partial file is named after Git's id, since the cached list has no SHA-256.
        partial = blobs / f"{_as_file_name(file.blob_id)}.incomplete"
        return Blob(file.path, url, blobs / _as_file_name(digest), file.size, partial)

    def _download(self, source: Repository, paths: Sequence[Path]) -> None:
        weights = [path for path in paths if path.suffix.lower() in WEIGHTS]
        blobs = self.blobs(weights) if weights else []
        self.require_disk(blobs)
        if blobs:
            more = f" and {len(weights) - 1} more" if len(weights) > 1 else ""
            size, stored = sum(blob.size for blob in blobs), sum(blob.stored for blob in blobs)
            kept = f", of which {in_units(stored)} are here" if stored else ""
            log.info("Downloading %s%s: %s%s", weights[0].name, more, in_units(size), kept)
        with source.explained():
            resumable = [blob for blob in blobs if _is_resumable(blob)]
        if resumable:
            source.download_list()  # With it and the folder, `shunter list` knows what was begun.
            source = replace(source, revision=self.folder.name)  # The branch may move meanwhile.
            with source.explained():
                self.folder.mkdir(parents=True, exist_ok=True)
                transfer.fetch(resumable, lambda blob: source.download([blob.name]))
        source.download(map(self.name_of, paths), quietly=resumable == blobs)

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _as_file_name(digest: str) -> str:
    """A gated repository masks its digests from those who may not read it."""
    return digest if re.fullmatch("[0-9a-f]{40,64}", digest) else "unknown"


def _is_resumable(blob: Blob) -> bool:
    """It needs a SHA-256, and a size that the hub serves over plain HTTP.

    Without symlinks, the library would copy the blob and leave it behind.
    """
    return (
        len(blob.path.name) == 64
        and blob.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
        and are_symlinks_supported()
    )


def _files_under(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in files)
