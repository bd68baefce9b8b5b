"""One repository of the Hugging Face hub, and its local cache."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from shunter.errors import LoadError


@dataclass(frozen=True, slots=True)
class Repository:
    name: str
    revision: str | None = None

    def cached(self) -> Path | None:
        """The folder of whatever has been downloaded. It touches no network."""
        with self._explained(), suppress(errors.LocalEntryNotFoundError):
            return self._snapshot([], offline=True)
        return None

    def at(self, snapshot: Path) -> Repository:
        """Held to the commit that a cached folder is named after."""
        return replace(self, revision=snapshot.name)

    def cached_file_names(self) -> list[str] | None:
        """What the hub holds, if the cache has kept the list. It touches no network."""
        with self._explained(), suppress(errors.CachedRepoTreeNotFoundError):
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
            return [file.path for file in files]
        return None

    def download(self, patterns: Sequence[str]) -> Path:
        """Fetches the files that match, showing progress, and returns their folder."""
        with self._explained():
            return self._snapshot(patterns, offline=False)

    def complete(self, folder: Path, names: Sequence[str]) -> None:
        """Fetches those of the files that a cached folder lacks."""
        if missing := [name for name in names if not (folder / name).exists()]:
            try:
                self.file_names()  # Where there is no network, this fails sooner than a download.
                self.download([glob.escape(name) for name in missing])
            except LoadError as error:
                raise LoadError(f"{folder / missing[0]} is missing: {error}") from error

    def file_names(self, timeout: float | None = None) -> list[str]:
        with self._explained("the hub cannot be reached"):
            # `list_repo_files` would retry for many seconds where there is no network.
            about = huggingface_hub.model_info(self.name, revision=self.revision, timeout=timeout)
        return [file.rfilename for file in about.siblings or ()]

    def _snapshot(self, patterns: Sequence[str], *, offline: bool) -> Path:
        folder = huggingface_hub.snapshot_download(
            self.name,
            revision=self.revision,
            allow_patterns=list(patterns),
            local_files_only=offline,
        )
        return Path(folder)

    @contextmanager
    def _explained(self, failure: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Transport errors belong to whichever client the hub uses.
            raise LoadError(self._explain(error, failure)) from error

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
            case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
                return f"{self.name} has not been downloaded, and the hub cannot be reached"
        reason = str(error).partition("\n")[0] or type(error).__name__
        failure = failure or f"downloading {self.name} failed"
        return f"{failure}: {reason}"
