"""Runs steps: one forward pass, the readouts, and then the only wait for the device."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from shunter.backends.base import Program
from shunter.backends.limits import Limits
from shunter.backends.step import (
    NOT_FINITE,
    NOTHING_TO_DRAW,
    Logprobs,
    Outcome,
    Readout,
    SamplingMetadata,
    Segment,
    StepResult,
    TokenMask,
)
from shunter.backends.torch.batch import Batch, Forward, download, upload
from shunter.backends.torch.sampler import NO_TOKEN, SamplerOutput, SampleRow, sample_tokens
from shunter.backends.torch.state import State
from shunter.plan import Floats, Plan, StateKind

SAMPLED_AT_ONCE = 2**23
"""Logits. It bounds the sampler's scratch memory."""

BEYOND_FLOAT16 = "The model's values do not fit in float16. Serve it with --dtype float32."


class TorchProgram(Program):
    """A GPU works on the forward pass while the host is still preparing the readouts."""

    def __init__(
        self, plan: Plan, forward: Forward, state: State, limits: Limits, blocks: int
    ) -> None:
        self.limits = limits
        self.blocks = blocks
        self._plan = plan
        self._forward = forward
        self._state = state
        self._keeps_state = any(op.state for op in plan.mixers)
        self._on_gpu = state.device.type == "cuda"

    @torch.inference_mode()
    def run(self, segments: Sequence[Segment]) -> StepResult:
        states, routes = self._forward(Batch.of(segments, self._keeps_state))
        outcomes = [Outcome() for _ in segments]
        output_rows: list[int] = []
        token_rows: list[int] = []
        samples: list[SampleRow] = []
        end = 0
        for segment, outcome in zip(segments, outcomes, strict=True):
            end += segment.count
            rows = range(end - segment.outputs, end)
            output_rows += rows
            if rows and segment.readout is Readout.TOKENS:
                token_rows += rows
                samples += _sample_rows(segment, outcome)
            elif rows:
                outcome.rows = self._read(states[rows.start : end], segment.readout)

        if routes is not None:
            routes = download(_select(routes, output_rows))
        finite = download(states[:end].isfinite().all(1))
        sampled = self._sample(_select(states, token_rows), samples) if samples else []
        self._synchronise()

        _deliver(sampled, segments, outcomes)
        # Without a mixer no row leaves anything behind, and the sampler checks the rows it reads.
        if self._plan.mixers or not self._plan.head:
            self._fail_unless(finite.numpy(), segments, outcomes)
        return StepResult(outcomes, None if routes is None else routes.numpy())

    @torch.inference_mode()
    def sample(
        self, metadata: SamplingMetadata, tokens: "array[int]", mask: TokenMask, logits: Floats
    ) -> Outcome:
        row, outcome = SampleRow(metadata, tokens, len(tokens), mask), Outcome()
        sampled = sample_tokens(upload(logits[None], self._state.device), [row])
        self._synchronise()
        _deliver(
            [sampled], [Segment(tokens, len(tokens) - 1, 1, 1, array("i"), metadata)], [outcome]
        )
        return outcome

    def read_state(self, kind: StateKind, index: int, into: memoryview | None = None) -> memoryview:
        parts = (view.cpu().numpy() for view in self._state.views(kind, index))
        out = None if into is None else np.frombuffer(into, np.uint8)
        return np.concatenate([np.empty(0, np.uint8), *parts], out=out).data

    @torch.inference_mode()
    def write_state(self, kind: StateKind, index: int, saved: memoryview) -> None:
        views, data = self._state.views(kind, index), torch.tensor(np.frombuffer(saved, np.uint8))
        if len(data) != sum(map(len, views)):
            raise ValueError("the saved state has the wrong size")
        for view in views:
            view.copy_(data[: len(view)])
            data = data[len(view) :]

    @torch.inference_mode()
    def copy_slot(self, source: int, target: int) -> None:
        sources, targets = (self._state.views(StateKind.RECURRENT, i) for i in (source, target))
        for saved, view in zip(sources, targets, strict=True):
            view.copy_(saved)

    def counters(self) -> Mapping[str, float]:
        if self._on_gpu:
            with suppress(RuntimeError):  # After a fault every call fails, but status must answer.
                free, total = torch.cuda.mem_get_info()
                return {"gpu_free_bytes": free, "gpu_total_bytes": total}
        return {}

    def close(self) -> None:
        self.__dict__.pop("_forward", None)
        self.__dict__.pop("_state", None)
        torch.cuda.empty_cache()

    def _synchronise(self) -> None:
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def _fail_unless(
        self, finite: NDArray[np.bool], segments: Sequence[Segment], outcomes: list[Outcome]
    ) -> None:
        """Rows that nobody reads count too, or their blocks would go into the prefix cache."""
        if finite.all():
            return
        by_segment = np.split(finite, np.cumsum([segment.count for segment in segments])[:-1])
        for rows, outcome in zip(by_segment, outcomes, strict=True):
            if not rows.all():
                half = self._state.dtype is torch.float16
                outcome.error = BEYOND_FLOAT16 if half else outcome.error or NOT_FINITE

    def _read(self, states: torch.Tensor, readout: Readout) -> Floats:
        """The array is filled by the time of the step's synchronisation."""
        values = self._forward.logits(states) if readout is Readout.LOGITS else states
        return download(values).numpy()

    def _sample(self, states: torch.Tensor, samples: Sequence[SampleRow]) -> list[SamplerOutput]:
        assert self._plan.head is not None
        rows = max(SAMPLED_AT_ONCE // self._plan.head.shape[0], 1)
        return [
            sample_tokens(self._forward.logits(states[i : i + rows]), samples[i : i + rows])
            for i in range(0, len(samples), rows)
        ]


def _select(values: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """`rows` ascend. When every sequence is decoding, they are simply the first ones."""
    if not rows or rows[-1] == len(rows) - 1:
        return values[: len(rows)]
    return values.index_select(0, upload(np.array(rows), values.device))


def _sample_rows(segment: Segment, outcome: Outcome) -> list[SampleRow]:
    assert segment.metadata is not None
    end = segment.start + segment.count
    places = range(end - segment.outputs + 1, end + 1)
    samples = [SampleRow(segment.metadata, segment.tokens, place) for place in places]
    if segment.mask is not None:
        if error := segment.mask.exception():
            outcome.error = str(error)
        else:
            samples[-1] = samples[-1]._replace(mask=segment.mask.result())
    return samples


def _deliver(
    sampled: Sequence[SamplerOutput], segments: Sequence[Segment], outcomes: list[Outcome]
) -> None:
    tokens = [token for each in sampled for token in each.tokens.tolist()]
    reports = [report for each in sampled for report in _reports(each)]
    end = 0
    for segment, outcome in zip(segments, outcomes, strict=True):
        if segment.metadata is None or segment.readout is not Readout.TOKENS:
            continue
        start, end = end, end + segment.outputs
        outcome.tokens = tokens[start:end]
        if NO_TOKEN in outcome.tokens:
            outcome.error = NOTHING_TO_DRAW
        elif (alternatives := segment.metadata.sampling.logprobs) is not None:
            outcome.logprobs = [
                Logprobs(values[0], list(islice(zip(top, values[1:], strict=True), alternatives)))
                for values, top in reports[start:end]
            ]


def _reports(sampled: SamplerOutput) -> Iterator[tuple[list[float], list[int]]]:
    if sampled.logprobs is None or sampled.top is None:
        return iter([([], [])] * len(sampled.tokens))
    return zip(sampled.logprobs.tolist(), sampled.top.tolist(), strict=True)
