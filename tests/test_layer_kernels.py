import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import linear, rotate_qkv
from tests.doubles import relative_error

TOLERANCE = {"float32": 2e-6, "bfloat16": 1e-2}


def normal(dtype, *shapes):
    """Arrays, and the same values in float64."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]
    return [jnp.asarray(x) for x in arrays], [x.astype(float) for x in arrays]


def normalised(x, gain):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * gain


def check_linear(implementation, dtype, rows, fan_out, fan_in, fused):
    gated = "gate" in fused
    shapes = (rows, fan_in), (fan_out, fan_in), (fan_in,), (fan_out,), (rows, fan_out // (1 + gated))
    arrays, (x, weight, gain, bias, residual) = normal(dtype, *shapes)
    expected = (normalised(x, gain) if "gain" in fused else x) @ weight.T + bias * ("bias" in fused)
    if gated:
        gate, up = np.split(expected, 2, axis=1)
        expected = gate * (1 + np.tanh(gate / 2)) / 2 * up
    options = {name: x for name, x in zip(["gain", "bias", "residual"], arrays[2:], strict=True) if name in fused}
    actual = linear(*arrays[:2], gated=gated, implementation=implementation, **options)
    assert actual.dtype == dtype
    assert relative_error(actual, expected + residual * ("residual" in fused)) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("fused", ["", "gain bias", "gain gate", "gain bias gate residual"])
@pytest.mark.parametrize("rows", [1, 19])
def test_linear_on_sizes_that_fill_no_block(implementation, dtype, rows, fused):
    check_linear(implementation, dtype, rows, 70, 100, fused)


@pytest.mark.parametrize(
    ("fan_out", "fan_in", "fused"),
    [
        (48, 1536, "residual"),
        (2048, 2100, "gain gate"),
        (1030, 4096, "gain"),
        (2200, 1000, "gain"),
        (2200, 1000, "residual"),
        (4300, 1024, "gain"),
        (34000, 136, "gain"),
    ],
)
def test_linear_with_each_tiling(fan_out, fan_in, fused):
    check_linear("triton", "bfloat16", 16, fan_out, fan_in, fused)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("group", "dim", "norms"), [(3, 64, False), (4, 128, True), (1, 16, True)])
def test_rotate_qkv(implementation, dtype, group, dim, norms):
    (qkv, gains), (wide, wide_gains) = normal(dtype, (3, 7, 2, group + 2, dim), (2, dim))
    angles = np.random.default_rng(1).uniform(0, 7, (3, 7, dim // 2))

    def turned(x, gain):
        low, high = np.split(normalised(x, gain) if norms else x, 2, axis=-1)
        pairs = (low + 1j * high) * np.exp(1j * angles[:, :, None])
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    cos, sin = jnp.asarray(np.cos(angles)), jnp.asarray(np.sin(angles))
    queries, keys, values = rotate_qkv(qkv, cos, sin, gains=gains if norms else None, implementation=implementation)
    assert relative_error(queries, turned(wide[:, :, :, :-2].reshape(3, 7, -1, dim), wide_gains[0])) < TOLERANCE[dtype]
    assert relative_error(keys, turned(wide[:, :, :, -2], wide_gains[1])) < TOLERANCE[dtype]
    np.testing.assert_array_equal(values, qkv[:, :, :, -1])
