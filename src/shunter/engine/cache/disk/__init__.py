"""The prefix cache on disk. docs/prefix-cache.md describes its format."""

from shunter.engine.cache.disk.folder import Folder
from shunter.engine.cache.disk.store import Store
from shunter.engine.cache.disk.tier import BUFFER_BYTES, DiskTier

__all__ = ["BUFFER_BYTES", "DiskTier", "Folder", "Store"]
