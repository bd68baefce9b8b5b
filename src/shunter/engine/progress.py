"""Tells the log, and any caller who asked, how far each prompt has been read."""

import logging
import time

from shunter.engine.request import PromptProgress
from shunter.engine.sequence import Sequence

log = logging.getLogger(__name__)

LOG_SECONDS = 5.0
"""Between two lines about one prompt, and before the first."""


def report_progress(sequence: Sequence) -> None:
    """Once for each new position, so a prompt that is read again after pre-emption is silent."""
    total = sequence.prompt_length
    processed = min(sequence.computed, total)
    if processed <= sequence.reported:
        return
    sequence.reported, now = processed, time.monotonic()
    progress = PromptProgress(total, sequence.cached_tokens, processed, now - sequence.started)
    if processed < total and now - (sequence.logged or sequence.started) >= LOG_SECONDS:
        sequence.logged = now
        log.info(
            "Reading a prompt: %d of %d tokens (%d cached), %.0f tokens a second",
            processed,
            total,
            progress.cached,
            (processed - progress.cached) / progress.seconds,
        )
    if sequence.on_progress:
        try:
            sequence.on_progress(sequence.request, progress)
        except Exception:  # No answer depends on it.
            log.exception("A progress listener failed")
