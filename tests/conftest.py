"""Settings for the whole suite. Shared helpers are in `tests/support`."""

import os

from hypothesis import settings

# On tiny tensors, torch's threads spend far longer waiting for each other than computing.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
