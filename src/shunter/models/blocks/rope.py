"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable

import numpy as np

from shunter import arithmetic
from shunter.checkpoints import Config
from shunter.checkpoints.config import MAX_COUNT
from shunter.plan import Angles, Floats, Tensor

TIME, LINE, COLUMN = range(3)
"""See `Angles.axes`."""

_ORIGINAL = "original_max_position_embeddings"

_Scaling = Callable[[Floats, float, Config], tuple[Floats, float]]
"""From the plain frequencies, their base and the settings, to frequencies and a magnitude."""


def rope_angles(config: Config, head_size: int, *, partial: bool = False) -> Angles:
    """`partial` is for a family that can leave some of a head's columns unturned."""
    rope = rope_settings(config)
    size = head_size
    if _scaling(rope) is not _proportional:  # That one reads the factor itself.
        if not partial:  # For these, transformers ignores the key and other servers do not.
            rope.only("partial_rotary_factor", 1)
        size = int(head_size * min(rope.positive("partial_rotary_factor"), 1.0))
    if size == 0 or size % 2:
        raise config.error("head_dim", f"leaves {size} columns to rotate, which do not form pairs")
    base = rope.positive("rope_theta")
    if base <= 1:
        raise rope.error("rope_theta", "must be more than 1")
    frequencies, magnitude = _scaling(rope)(_plain_frequencies(base, size), base, rope)
    axes = _interleaved_axes(rope, size // 2) if config.flag("use_mrope", False) else ()
    return Angles(Tensor.of(frequencies, "rope frequencies"), magnitude, axes)


def axial_angles(config: Config, head_size: int, usual: float, axes: tuple[int, int]) -> Angles:
    """For a vision tower: half of the pairs turn with each of two axes. `usual` is the base."""
    rope = config.section("rope_parameters")
    rope.only("rope_type", "axial", "default")
    if head_size % 4:
        raise config.error("head_dim", f"is {head_size}, which does not form pairs for two axes")
    half = _plain_frequencies(rope.positive("rope_theta", usual), head_size // 2)
    return Angles(Tensor.of(np.tile(half, 2)), axes=tuple(axis for axis in axes for _ in half))


def context_length(config: Config) -> int:
    """The positions over which the frequencies stay the same.

    Past them, `dynamic` and `longrope` turn earlier keys afresh, so that nothing could be cached.
    """
    rope, longest = rope_settings(config), config.count("max_position_embeddings", 2048)
    if _scaling(rope) is _yarn:
        # gpt-oss's `max_position_embeddings` includes the factor. Qwen's users add YaRN themselves.
        return max(longest, min(round(rope.count(_ORIGINAL) * rope.positive("factor")), MAX_COUNT))
    return min(rope.count(_ORIGINAL), longest) if _scaling(rope) is _longrope else longest


def rope_settings(config: Config) -> Config:
    """From wherever the config keeps them, and with their defaults."""
    # Version 5 of transformers moved these keys from the top level into `rope_parameters`.
    rope, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    if not rope.values:
        rope = parameters
    # A base at the top level may be no more than the family's default.
    base = parameters.values.get("rope_theta")
    if "rope_theta" not in rope and base not in (None, config.values.get("rope_theta")):
        problem = "would replace rope_parameters and lose its rope_theta: move its keys into that"
        raise config.error("rope_scaling", problem)
    for kind in ("full_attention", "sliding_attention"):  # Settings for one kind of layer.
        rope.only(kind)
    if _ORIGINAL in config:  # This one alone wins from the top level.
        rope = rope.updated(original_max_position_embeddings=config.count(_ORIGINAL))
    longest = config.values.get("max_position_embeddings")
    return rope.with_defaults(
        rope_theta=config.positive("rope_theta", 10_000),
        partial_rotary_factor=config.positive("partial_rotary_factor", 1),
        max_position_embeddings=longest,
        original_max_position_embeddings=longest,
    )


def _interleaved_axes(rope: Config, pairs: int) -> tuple[int, ...]:
    """The axes take turns until each has had its share of the pairs. The rest are time's."""
    shares = rope.list_of(int, "mrope_section", [11, 11, 10])
    if len(shares) < 3:
        raise rope.error("mrope_section", "must have a share for each of three axes")
    return tuple(pair % 3 if pair // 3 < shares[pair % 3] else TIME for pair in range(pairs))


def _scaling(rope: Config) -> _Scaling:
    return rope.choice(rope.spelling("rope_type", "type"), _SCALINGS, "default")


def _plain_frequencies(base: float, size: int) -> Floats:
    """Rounded where training code rounds them: the last bit shows at distant positions."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    powers = arithmetic.exp_each(exponents.astype(np.float64) * arithmetic.log(base))
    return np.reciprocal(powers.astype(np.float32))


def _unscaled(frequencies: Floats, base: float, rope: Config) -> tuple[Floats, float]:
    return frequencies, 1.0


def _linear(frequencies: Floats, base: float, rope: Config) -> tuple[Floats, float]:
    return frequencies / np.float32(rope.positive("factor")), 1.0


def _proportional(frequencies: Floats, base: float, rope: Config) -> tuple[Floats, float]:
    """Pairs are formed over the whole head, and all but the fastest stand still."""
    slowed = frequencies / np.float32(rope.positive("factor", 1))
    slowed[int(len(slowed) * rope.positive("partial_rotary_factor")) :] = 0
    return slowed, 1.0


def _listed(frequencies: Floats, base: float, rope: Config) -> tuple[Floats, float]:
    """A factor for each pair, which is how GGUF records Llama 3's scaling."""
    return _divided(frequencies, rope, "factors"), 1.0


def _longrope(frequencies: Floats, base: float, rope: Config) -> tuple[Floats, float]:
    """Its half for short sequences. See `context_length`."""
    slowed = _divided(frequencies, rope, "short_factor")
    context = rope.count(_ORIGINAL, least=2)
    stretch = rope.positive("factor", rope.count("max_position_embeddings") / context)
    magnitude = math.sqrt(1 + arithmetic.log(max(stretch, 1)) / arithmetic.log(context))
    return slowed, rope.positive("attention_factor", magnitude)


def _llama3(frequencies: Floats, base: float, rope: Config) -> tuple[Floats, float]:
    """Slows the pairs that turn only a few times in the original context."""
    turns = frequencies * rope.count(_ORIGINAL) / (2 * math.pi)
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    ramp = np.clip((high - turns.astype(np.float64)) / max(high - low, 1e-9), 0, 1)
    return _slow(frequencies, rope.positive("factor"), ramp), 1.0


def _yarn(frequencies: Floats, base: float, rope: Config) -> tuple[Floats, float]:
    """The same idea, with a ramp that is linear in the pair's index, and sharper attention."""
    pairs, factor = len(frequencies), rope.positive("factor")
    context = rope.count(_ORIGINAL)

    def pair_that_makes(turns: float) -> float:
        return pairs * arithmetic.log(context / (2 * math.pi * turns)) / arithmetic.log(base)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * arithmetic.log(max(factor, 1))

    low = pair_that_makes(rope.positive("beta_fast", 32))
    high = pair_that_makes(rope.positive("beta_slow", 1))
    if rope.flag("truncate", "truncate" not in rope.values):  # transformers reads null as false.
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    magnitude = sharpening(1)
    if rope.number("mscale", 0) and rope.number("mscale_all_dim", 0):
        magnitude = sharpening(rope.positive("mscale"))
        magnitude /= sharpening(rope.positive("mscale_all_dim"))
    return _slow(frequencies, factor, ramp), rope.positive("attention_factor", magnitude)


def _divided(frequencies: Floats, rope: Config, key: str) -> Floats:
    factors = np.array(rope.positives(key, len(frequencies)), np.float32)
    return frequencies / factors


def _slow(frequencies: Floats, factor: float, share: np.typing.NDArray[np.floating]) -> Floats:
    return np.asarray(frequencies * (1 - share + share / factor), np.float32)


_SCALINGS: dict[str, _Scaling] = {
    "default": _unscaled,
    "dynamic": _unscaled,  # See `context_length`.
    "linear": _linear,
    "listed": _listed,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
