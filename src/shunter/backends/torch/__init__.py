"""Plans on PyTorch: Triton kernels on a GPU, plain operations on a CPU."""

from shunter.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
