"""Files on a hub or a disk, seen as a config, named tensors and a vocabulary."""

from shunter.checkpoints.catalogue import CATALOGUE, Entry
from shunter.checkpoints.checkpoint import Checkpoint
from shunter.checkpoints.config import Config
from shunter.checkpoints.dummy import dummy_checkpoint
from shunter.checkpoints.gguf_file import Gguf
from shunter.checkpoints.sources import locate, open_checkpoint, open_vocabulary
from shunter.checkpoints.vocabulary import Vocabulary
from shunter.checkpoints.weights import LoadReport, Weights

__all__ = [
    "CATALOGUE",
    "Checkpoint",
    "Config",
    "Entry",
    "Gguf",
    "LoadReport",
    "Vocabulary",
    "Weights",
    "dummy_checkpoint",
    "locate",
    "open_checkpoint",
    "open_vocabulary",
]
