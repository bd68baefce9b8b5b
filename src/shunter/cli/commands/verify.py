"""`shunter verify`."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np

from shunter import runtime
from shunter.backends.step import Readout
from shunter.checkpoints import Vocabulary
from shunter.checkpoints.pins import NO_PINS, write_pins
from shunter.cli import options
from shunter.cli.flags import flag, takes
from shunter.engine import Engine
from shunter.engine.request import Media, Request, Update
from shunter.errors import EngineError, LoadError
from shunter.progress import in_units
from shunter.sampling import Sampling
from shunter.settings import Settings
from shunter.tasks import TextGeneration
from shunter.vision import ImageReader, ImageUrl, Tower

_PROMPT = (
    "the harbour town wakes before the sun. fishing boats leave while it is still dark, and by "
    "the time that the bakers open their doors the first of them are on their way home. the"
)
_NEW_TOKENS = 16
_NEW_TOKENS_AFTER_IMAGE = 2
"""Few, since the image is encoded afresh for each."""


@takes(settings=options.imageless_settings)
def command(
    settings: Settings,
    pin_file: Annotated[
        Path | None,
        flag("--write-pins", metavar="FILE", help="If all is well, record the files' checksums."),
    ] = None,
) -> None:
    """Load a model strictly, then check a cached generation against an uncached one."""
    # New pins are wanted for just the files that the built-in ones would refuse.
    pins = NO_PINS if pin_file and settings.pins is None else settings.pins
    loaded = runtime.start(replace(settings, pins=pins))
    with closing(loaded.engine) as engine:
        _describe(loaded)
        if engine.context < 2:
            raise LoadError("a window of one token leaves no room to check anything")
        vocabulary = loaded.checkpoint.vocabulary()
        prompt = _encode_prompt(vocabulary, engine.vocab_size)[: engine.context // 2]
        if isinstance(loaded.model.task, TextGeneration):
            tokens = _check_generation(engine, prompt, _NEW_TOKENS)
            _show("Generation", f"{len(tokens)} tokens, bit for bit the same with no cache")
            _show("Text", repr(vocabulary.tokenizer.decode(tokens)))
        else:
            _check_reading(engine, prompt)
            _show("Reading", f"{len(prompt)} tokens, bit for bit the same alone and in a batch")
        if loaded.image_reader and loaded.tower:
            _show("Image", _check_image(engine, prompt, loaded.image_reader, loaded.tower))
    if pin_file:
        write_pins(loaded.checkpoint, pin_file)
        _show("Pins", f"written to {pin_file}")


def _show(label: str, value: str) -> None:
    print(f"{label:12}{value}", flush=True)


def _describe(loaded: runtime.Runtime) -> None:
    checkpoint, model, report = loaded.checkpoint, loaded.model, loaded.report
    _show("Files", f"{len(checkpoint.files)} in {checkpoint.path}")
    if checkpoint.mmproj:
        _show("Projector", str(checkpoint.mmproj.files[0]))
    _show("Family", report.config.text("model_type", model.card.architecture))
    _show("Parameters", f"{model.parameter_count:,}")
    _show("Context", f"{model.context_length:,} tokens")
    types = Counter(tensor.dtype.name for tensor in report.loaded)
    counts = ", ".join(f"{count} {name}" for name, count in types.most_common())
    size = in_units(sum(tensor.nbytes for tensor in report.loaded))
    _show("Tensors", f"{len(report.loaded)} loaded ({counts}), {size}")
    if report.skipped:
        _show("Skipped", f"{len(report.skipped)} that are not needed, such as {report.skipped[0]}")
    _show("Back end", loaded.backend.description)


def _encode_prompt(vocabulary: Vocabulary, vocab_size: int) -> list[int]:
    ids = vocabulary.tokenizer.encode(_PROMPT).ids
    prompt = [token for token in ids if token < (vocabulary.dropped_from or vocab_size)]
    if not prompt:
        raise LoadError("the tokenizer gives no tokens that the model knows for plain English")
    return prompt


def _check_generation(
    engine: Engine, prompt: list[int], count: int, media: Sequence[Media] = ()
) -> list[int]:
    count = min(count, engine.context - len(prompt))
    request = Request(prompt, count, Sampling(temperature=0, logprobs=1), media=media)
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


def _check_image(engine: Engine, text: list[int], reader: ImageReader, tower: Tower) -> str:
    """The image's rows take the place of the first tokens, so no chat template is needed."""
    (image,) = reader.open([ImageUrl(_gradient_url(), tiled=False)], scope=b"")
    assert image is not None  # Only an optional one can be left out.
    prompt = text[:1] * image.rows + text
    if len(prompt) >= engine.context:
        return f"not checked: the window has no room for its {image.rows} tokens"
    media = Media(
        image.digest, [range(image.rows)], partial(tower.encode, image), image.tiling.columns
    )
    _check_generation(engine, prompt, _NEW_TOKENS_AFTER_IMAGE, [media])
    return f"{image.rows} tokens, and what follows is bit for bit the same with no cache"


def _gradient_url() -> str:
    from PIL import Image  # Pillow is loaded only where there are images.

    file = io.BytesIO()
    Image.radial_gradient("L").save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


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
