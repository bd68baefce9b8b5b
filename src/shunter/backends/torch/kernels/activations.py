"""The activations of gated units."""

import triton
import triton.language as tl


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`ACTIVATION` is the name of an `Activation`."""
    if ACTIVATION == "SILU":
        gate *= tl.sigmoid(gate)
    elif ACTIVATION == "GELU":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION == "GELU_TANH":  # (1 + tanh z) / 2 is sigmoid(2 z).
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == "SIGMOID":
        gate = tl.sigmoid(gate)
    elif ACTIVATION == "RELU2":
        gate *= tl.maximum(gate, 0.0)
    else:
        tl.static_assert(ACTIVATION == "CLAMPED_SILU")
        gate = tl.minimum(gate, 7.0)
        gate *= tl.sigmoid(1.702 * gate)
        up = tl.minimum(tl.maximum(up, -7.0), 7.0) + 1.0
    return gate * up
