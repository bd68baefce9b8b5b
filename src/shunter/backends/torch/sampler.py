"""Logits to tokens, on the device and without waiting for it. `Sampling` states the rules.

Probabilities are summed as fixed-point integers. Integer sums are exact in any order, so the
results do not depend on how PyTorch divides the work, which changes with the batch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shunter.backends.step import SamplingMetadata, TokenMask
from shunter.backends.torch.batch import download, upload
from shunter.plan import Array
from shunter.sampling import MAX_TOP_LOGPROBS, Sampling

NO_TOKEN = -1
"""Sampled for a row with no finite logit left, or with one that is NaN or +inf."""

_ONE = 2.0**40
"""The mass of the likeliest token. Sums are exact even as float64 up to 2**13 such tokens."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class SampleRow(NamedTuple):
    """One row of logits, which decides or scores `tokens[place]`."""

    metadata: SamplingMetadata
    tokens: Sequence[int]
    place: int
    mask: TokenMask | None = None

    @property
    def known(self) -> bool:
        return self.place < self.metadata.prompt_length


class SamplerOutput(NamedTuple):
    """On their way to the host. Log-probabilities are there if any row asked for them."""

    tokens: torch.Tensor
    logprobs: torch.Tensor | None = None
    """The chosen token's, then those of `top`."""
    top: torch.Tensor | None = None


def sample_tokens(logits: torch.Tensor, samples: Sequence[SampleRow]) -> SamplerOutput:
    scores = _restrict(_penalise(logits, samples), samples)
    best, tokens = scores.max(1)
    if any(each.metadata.sampling.temperature > 0 and not each.known for each in samples):
        tokens = _draw(scores, best, tokens, samples)
    tokens = tokens.where(best.abs() < torch.inf, NO_TOKEN)
    if known := [
        (row, sample.tokens[sample.place]) for row, sample in enumerate(samples) if sample.known
    ]:
        rows, given = upload(np.array(known).T, logits.device)
        tokens[rows] = given
    if all(each.metadata.sampling.logprobs is None for each in samples):
        return SamplerOutput(download(tokens))
    return SamplerOutput(*map(download, (tokens, *_logprobs(logits, tokens))))


def uniforms(keys: Sequence[int], indices: Sequence[int]) -> Array:
    """The numbers that `SamplingMetadata` defines."""
    z = np.array(keys, np.uint64) + (np.array(indices, np.uint64) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


def _penalise(logits: torch.Tensor, samples: Sequence[SampleRow]) -> torch.Tensor:
    settings = (each.metadata.sampling for each in samples)
    penalties = [(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s in settings]
    rows = [
        row for row, each in enumerate(penalties) if each != (1, 0, 0) and not samples[row].known
    ]
    if not rows:
        return logits

    def count(span: Callable[[SampleRow], Sequence[int]]) -> torch.Tensor:
        places = [np.asarray(span(samples[row]), np.int64) + row * logits.shape[1] for row in rows]
        flat = upload(np.concatenate(places), logits.device)
        counts = torch.zeros(logits.numel(), dtype=torch.int32, device=logits.device)
        return counts.index_add_(0, flat, torch.ones_like(flat, dtype=torch.int32)).view_as(logits)

    on_device = upload(np.array(penalties, np.float32), logits.device)
    repetition, frequency, presence = on_device.T[..., None]
    if any(each[0] != 1 for each in penalties):
        seen = count(lambda sample: sample.tokens[: sample.place]) > 0
        logits = (logits / repetition).where(logits > 0, logits * repetition).where(seen, logits)
    if any(each[1:] != (0, 0) for each in penalties):
        counts = count(lambda sample: sample.tokens[sample.metadata.prompt_length : sample.place])
        logits = logits - (counts * frequency + (counts > 0) * presence)
    return logits


def _restrict(scores: torch.Tensor, samples: Sequence[SampleRow]) -> torch.Tensor:
    """Applies biases, bans and masks."""
    vocabulary, device = scores.shape[1], scores.device
    shifts: dict[int, float] = {}
    for row, (metadata, _, place, _) in enumerate(samples):
        for token, bias in metadata.sampling.logit_bias.items():
            shifts[row * vocabulary + token] = bias
        if place < metadata.banned_until:
            shifts.update((row * vocabulary + token, -torch.inf) for token in metadata.banned)
    if shifts:
        places, amounts = np.array(list(shifts)), np.array(list(shifts.values()), np.float32)
        shifted = scores.flatten().index_add(0, upload(places, device), upload(amounts, device))
        scores = shifted.view_as(scores)

    if masks := {row: sample.mask for row, sample in enumerate(samples) if sample.mask is not None}:
        words = np.full((len(samples), -(-vocabulary // 32)), -1, np.int32)
        for row, mask in masks.items():
            words[row, : len(mask)] = mask[: words.shape[1]]
            words[row, len(mask) :] = 0
        bits = upload(words, device)[..., None] >> torch.arange(32, device=device).int() & 1
        scores = scores.where(bits.flatten(1)[:, :vocabulary].bool(), -torch.inf)
    return scores


def _draw(
    scores: torch.Tensor, best: torch.Tensor, greedy: torch.Tensor, samples: Sequence[SampleRow]
) -> torch.Tensor:
    """A filter that a row does not ask for leaves that row exactly as it is."""
    vocabulary = scores.shape[1]
    settings = [each.metadata.sampling for each in samples]
    numbers = uniforms([each.metadata.key for each in samples], [each.place for each in samples])
    columns = [
        (each.temperature, _top_k(each, vocabulary), each.min_p, each.typical_p, each.top_p, u)
        for each, u in zip(settings, numbers, strict=True)
    ]
    on_device = upload(np.array(columns), scores.device).T[..., None]
    temperature, top_k, min_p, typical_p, top_p, uniform = on_device

    exponents = (scores - best[:, None]) / temperature
    mass = _mass(exponents)
    if any(each.top_k > 0 or each.top_p < 1 for each in settings):
        ranked, order = scores.sort(dim=1, descending=True, stable=True)
    if any(each.top_k > 0 for each in settings):
        mass *= scores >= ranked.gather(1, top_k.long() - 1)
    if any(each.min_p > 0 for each in settings):
        mass *= mass >= min_p * _ONE
    if any(each.typical_p < 1 for each in settings):
        # Surprise and entropy both hold the log of the total, which cancels in their difference.
        weighted = (mass * exponents).nan_to_num().long().sum(1, keepdim=True)
        distance = (exponents - weighted.double() / mass.sum(1, keepdim=True)).abs()
        mass = _keep_leading(mass, distance.argsort(dim=1, stable=True), typical_p)
    if any(each.top_p < 1 for each in settings):
        mass = _keep_leading(mass, order, top_p)

    ends = mass.cumsum(1)
    drawn = torch.searchsorted(ends, (uniform * ends[:, -1:]).long(), right=True)
    return drawn.where(temperature > 0, greedy[:, None])[:, 0]


def _top_k(sampling: Sampling, vocabulary: int) -> int:
    return sampling.top_k if 0 < sampling.top_k < vocabulary else vocabulary


def _keep_leading(mass: torch.Tensor, order: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """Keeps each token while the mass before it in `order` is below `share` of the whole."""
    ranked = mass.gather(1, order)
    ends = ranked.cumsum(1)
    limit = (share * ends[:, -1:]).clamp(min=1).where(share < 1, torch.inf)
    return mass.scatter(1, order, ranked * (ends - ranked < limit))


def _mass(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents.exp() * _ONE).long()


def _logprobs(logits: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    top = logits.argsort(dim=1, descending=True, stable=True)[:, :MAX_TOP_LOGPROBS]
    exponents = logits.double() - logits.gather(1, top[:, :1])
    total = _mass(exponents).sum(1, keepdim=True).double() / _ONE
    reported = torch.cat([tokens[:, None].clamp(0, logits.shape[1] - 1), top], 1)
    return (exponents.gather(1, reported) - total.log()).float(), top.contiguous()
