"""Answers a file of requests in OpenAI's batch format, and resumes where it was stopped.

The output is the only lasting state. Each answer in it names its request by a digest and its model
by a fingerprint, so every run can work out from the two files what is left to do.
"""

from shunter.batches.batch import Batch, open_batch
from shunter.batches.runner import run

__all__ = ["Batch", "open_batch", "run"]
