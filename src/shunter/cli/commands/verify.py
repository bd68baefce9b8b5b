"""`shunter verify`."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np

from shunter import runtime
from shunter.backends.step import Readout, Sampling
from shunter.checkpoints import LoadReport, Vocabulary
from shunter.checkpoints.pins import NO_PINS, open_pinned, write_pins
from shunter.cli import options
from shunter.cli.flags import flag, takes
from shunter.engine import Engine
from shunter.engine.request import Request, Update
from shunter.errors import EngineError, LoadError
from shunter.models import Model, load_model
from shunter.plan import Embed
from shunter.settings import Settings

_PROMPT = (
    "the harbour town wakes before the sun. fishing boats leave while it is still dark, and by "
    "the time that the bakers open their doors the first of them are on their way home. the"
)
_NEW_TOKENS = 16


@takes(settings=options.model_settings)
def command(
    settings: Settings,
    pin_file: Annotated[
        Path | None,
        flag("--write-pins", metavar="FILE", help="If all is well, record the files' checksums."),
    ] = None,
) -> None:
    """Load a model strictly, then check a cached generation against an uncached one."""
    # New pins are wanted for just the files that the built-in ones would refuse.
    pins = settings.pins or (NO_PINS if pin_file else None)
    checkpoint = open_pinned(settings.model, settings.checkpoint, pins)
    model, report = load_model(checkpoint)
    vocabulary = checkpoint.vocabulary()
    _show("Files", f"{len(checkpoint.files)} in {checkpoint.path}")
    _show("Family", checkpoint.config.text("model_type", model.serving.architecture))
    _show("Parameters", f"{model.parameter_count:,}")
    _show("Context", f"{model.context_length:,} tokens")
    _show_tensors(report)
    prompt = _encode_prompt(vocabulary, model)

    loaded = runtime.start(settings, checkpoint)
    with closing(loaded.engine) as engine:
        _show("Back end", loaded.backend.description)
        if engine.context < 2:
            raise LoadError("a window of one token leaves no room to check anything")
        prompt = prompt[: engine.context // 2]
        if model.plan.head:
            tokens = _check_generation(engine, prompt)
            _show("Generation", f"{len(tokens)} tokens, bit for bit the same with no cache")
            _show("Text", repr(vocabulary.tokenizer.decode(tokens)))
        else:
            _check_reading(engine, prompt)
            _show("Reading", f"{len(prompt)} tokens, bit for bit the same alone and in a batch")
    if pin_file:
        write_pins(checkpoint, pin_file)
        _show("Pins", f"written to {pin_file}")


def _show(label: str, value: str) -> None:
    print(f"{label:12}{value}", flush=True)


def _show_tensors(report: LoadReport) -> None:
    types = Counter(tensor.dtype.name for tensor in report.loaded)
    counts = ", ".join(f"{count} {name}" for name, count in types.most_common())
    megabytes = sum(tensor.nbytes for tensor in report.loaded) / 1e6
    _show("Tensors", f"{len(report.loaded)} loaded ({counts}), {megabytes:,.1f} MB")
    if report.skipped:
        _show("Skipped", f"{len(report.skipped)} that are not needed, such as {report.skipped[0]}")


def _encode_prompt(vocabulary: Vocabulary, model: Model) -> list[int]:
    rows = next(op.table.shape[0] for op in model.plan.ops if isinstance(op, Embed))
    ids = vocabulary.tokenizer.encode(_PROMPT).ids
    prompt = [token for token in ids if token < (vocabulary.dropped_from or rows)]
    if not prompt:
        raise LoadError("the tokenizer gives no tokens that the model knows for plain English")
    return prompt


def _check_generation(engine: Engine, prompt: list[int]) -> list[int]:
    count = min(_NEW_TOKENS, engine.context - len(prompt))
    request = Request(prompt, count, Sampling(temperature=0, logprobs=1))
    (cached,) = _complete(engine, [request])
    tokens = list(cached.tokens)
    for index, logprobs in enumerate(cached.logprobs):
        if not np.isfinite(logprobs.chosen):
            raise EngineError(f"the logits of token {index + 1} are not finite")
        # In a scope of its own, a request shares nothing with those before it.
        afresh = replace(request, prompt=prompt + tokens[:index], max_tokens=1, scope=b"%d" % index)
        (uncached,) = _complete(engine, [afresh])
        if list(uncached.logprobs) != [logprobs]:
            raise EngineError(
                f"token {index + 1} differs: {logprobs.top} with the cache, "
                f"but {uncached.logprobs[0].top} without"
            )
    return tokens


def _check_reading(engine: Engine, prompt: list[int]) -> None:
    request = Request(prompt, 0, readout=Readout.HIDDEN)
    (alone,) = _complete(engine, [request])
    _, batched = _complete(engine, [replace(request, prompt=prompt[::-2]), replace(request)])
    assert alone.rows is not None and batched.rows is not None
    if not np.isfinite(alone.rows).all():
        raise EngineError("the hidden states are not finite")
    if not np.array_equal(alone.rows, batched.rows):
        raise EngineError("the hidden states in a batch differ from those computed alone")


def _complete(engine: Engine, requests: list[Request]) -> list[Update]:
    updates = engine.complete(requests)
    for update in updates:
        if update.error:
            raise EngineError(update.error)
    return updates
