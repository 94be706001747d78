import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    Int8,
    Packed,
    add_and_norm,
    add_linear,
    convolve,
    linear,
    linear_parts,
    project_qkv,
    rotate_qkv,
)
from pallas_kernels.backend import on_gpu
from tests.doubles import relative_error

pytestmark = pytest.mark.as_shipped

TOLERANCE = {"float32": 2e-6, "bfloat16": 1e-2}


def normal(dtype, *shapes):
    """Arrays, and the same values in float64."""
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]
    return [jnp.asarray(x) for x in arrays], [x.astype(float) for x in arrays]


def normalised(x, gain):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * gain


def rounded(weight):
    """In 8 bits, and the values that those stand for."""
    small = Int8.of(weight)
    integers, scales = small.matrix(jnp.float32)
    return small, np.asarray(integers, float) * np.asarray(scales)[:, None]


def packed_with_outliers(weight):
    """Exceptions large enough that a product without them is far off."""
    rng = np.random.default_rng(2)
    places = [rng.integers(size, size=len(weight) // 3) for size in weight.shape]
    weight = weight.at[*places].multiply(300)
    return Packed.of(weight), np.asarray(weight, float)


def check_linear(implementation, dtype, rows, fan_out, fan_in, fused, linear=linear):
    gated = "gate" in fused
    shapes = (rows, fan_in), (fan_out, fan_in), (fan_in,), (fan_out,)
    arrays, (x, weight, gain, bias) = normal(dtype, *shapes)
    if "int8" in fused:
        arrays[1], weight = rounded(arrays[1])
    if "packed" in fused:
        arrays[1], weight = packed_with_outliers(arrays[1])
    expected = (normalised(x, gain) if "gain" in fused else x) @ weight.T + bias * ("bias" in fused)
    if gated:
        gate, up = np.split(expected, 2, axis=1)
        expected = gate * (1 + np.tanh(gate / 2)) / 2 * up
    options = {name: x for name, x in zip(["gain", "bias"], arrays[2:], strict=True) if name in fused}
    actual = linear(*arrays[:2], gated=gated, implementation=implementation, **options)
    assert actual.dtype == dtype
    assert relative_error(actual, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("fused", ["", "gain bias", "gain gate", "gain bias gate", "int8 gain bias gate"])
@pytest.mark.parametrize("rows", [1, 19])
def test_linear_on_sizes_that_fill_no_block(implementation, dtype, rows, fused):
    check_linear(implementation, dtype, rows, 70, 100, fused)


@pytest.mark.parametrize(
    ("rows", "fan_out", "fan_in", "fused"),
    [
        (16, 48, 1536, ""),
        (16, 2048, 2100, "gain gate"),
        (16, 4100, 2100, "gain gate"),
        (40, 1100, 2100, "gain gate"),
        (70, 1100, 2100, "int8 gate bias"),
        (32, 2200, 1000, "int8 gain"),
        (17, 34000, 136, "gain"),
        (64, 34000, 136, "int8"),
        (3, 70, 100, "packed gain bias"),
        (19, 256, 1024, "packed gain gate"),
        (70, 128, 600, "packed gate"),
    ],
)
def test_linear_with_each_tiling(rows, fan_out, fan_in, fused):
    # Interpreted, these run for longer than they compile, so they are worth optimising.
    options = None if on_gpu() else {"xla_backend_optimization_level": 1}
    optimised = jax.jit(linear, static_argnames=("gated", "implementation"), compiler_options=options)
    check_linear("triton", "bfloat16", rows, fan_out, fan_in, fused, optimised)


def test_int8_rounds_each_row_to_its_nearest_step():
    weight = np.random.default_rng(0).normal(size=(5, 600)) * np.array([1, 1e-20, 1e4, 0, 1])[:, None]
    weight[4, :255], weight[4, 255:] = np.arange(-127, 128), 0
    _, values = rounded(jnp.asarray(weight, jnp.float32))
    assert (np.abs(values - weight) <= np.abs(weight).max(axis=1, keepdims=True) / 253).all()
    np.testing.assert_array_equal(values[3:], weight[3:])
    with pytest.raises(ValueError, match="even number of columns"):
        Int8.of(jnp.ones((2, 3)))


def test_packing_keeps_every_bit():
    rng = np.random.default_rng(0)
    every_pattern = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    wild = (rng.normal(size=(70, 300)) * np.logspace(-30, 30, 70)[:, None]).astype("bfloat16").view(np.uint16)
    wild[::16, 3:40:9], wild[-2:], wild[-1, ::2] = rng.integers(2**10, size=(5, 5)), 0, 0x8000
    wild[1::7, 299] += 9 << 7
    for bits in (every_pattern, wild):
        packed = Packed.of(jnp.asarray(bits.view("bfloat16")))
        np.testing.assert_array_equal(np.asarray(packed.unpack()).view(np.uint16), bits)
        rows = np.array([64, 0, 1, 16, 0])
        np.testing.assert_array_equal(np.asarray(packed.unpack(rows)).view(np.uint16), bits[rows])


def test_a_packed_product_reads_the_exact_weights(implementation):
    [weight], _ = normal("bfloat16", (70, 300))
    packed, values = packed_with_outliers(weight.at[::9, ::50].multiply(1e-7).at[5].set(0))
    parts = linear_parts(jnp.eye(300, dtype=jnp.bfloat16), packed, implementation=implementation)
    np.testing.assert_array_equal(np.asarray(parts, float).sum(axis=0).T, values)


def test_packing_saves_a_quarter_or_declines():
    [weight], _ = normal("bfloat16", (256, 2560))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(Packed.of(weight))) * 8 / weight.size < 12.1
    assert Packed.of(weight.at[:, ::3].multiply(1e-9)) is None
    with pytest.raises(ValueError, match="only a bfloat16 matrix"):
        Packed.of(weight.astype(jnp.float32))


def test_every_byte_widens_exactly(implementation):
    weight = jnp.resize(jnp.arange(-127.0, 128), (4, 512))
    product = linear(jnp.eye(512, dtype=jnp.bfloat16), Int8.of(weight), implementation=implementation)
    np.testing.assert_array_equal(product.T, weight)


@pytest.mark.parametrize(
    ("dtype", "rows", "size", "fan_in", "int8"),
    [("float32", 3, 70, 100, False), ("bfloat16", 19, 1100, 2000, False), ("bfloat16", 64, 1100, 2000, True)],
)
def test_parts_add_up_to_the_residual_and_its_norm(implementation, dtype, rows, size, fan_in, int8):
    shapes = (1, rows, fan_in), (size, fan_in), (size,), (1, rows, size), (size,)
    (x, weight, bias, residual, gain), wide = normal(dtype, *shapes)
    if int8:
        weight, wide[1] = rounded(weight)
    parts = linear_parts(x, weight, bias=bias * 8, implementation=implementation)
    total, normed = add_and_norm(residual * 8, parts, gain, implementation=implementation)
    expected = wide[0] @ wide[1].T + 8 * (wide[2] + wide[3])
    assert (len(parts) > 1) == (implementation == "triton")
    assert relative_error(total, expected) < TOLERANCE[dtype]
    assert relative_error(normed, normalised(expected, wide[4])) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("rows", "fan_out", "fan_in", "form"),
    [(16, 48, 1536, None), (32, 2200, 1000, rounded), (3, 70, 100, packed_with_outliers)],
)
def test_add_linear_with_each_form_of_weight(rows, fan_out, fan_in, form):
    (residual, x, weight, bias), wide = normal(
        "bfloat16", (rows, fan_out), (rows, fan_in), (fan_out, fan_in), (fan_out,)
    )
    if form:
        weight, wide[2] = form(weight)
    for total in add_linear(residual * 8, x, weight, bias=bias, implementation="triton"):
        assert total.dtype == "bfloat16"
        assert relative_error(total, 8 * wide[0] + wide[1] @ wide[2].T + wide[3]) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_float32_residual_keeps_what_bfloat16_would_round_away(implementation, dtype):
    (x, weight, bias, gain), wide = normal(dtype, (1, 19, 100), (70, 100), (70,), (70,))
    residual, change = jnp.full((1, 19, 70), 2.0**12), wide[0] @ wide[1].T + wide[2]
    total, narrow = add_linear(residual, x, weight, bias=bias, implementation=implementation)
    assert relative_error(total - residual, change) < 1e-4
    np.testing.assert_array_equal(narrow, total.astype(dtype), strict=True)
    total, normed = add_and_norm(residual, jnp.float32(change)[None], gain, implementation=implementation)
    assert relative_error(total - residual, change) < 1e-4
    assert normed.dtype == dtype
    assert relative_error(normed, normalised(2**12 + change, wide[3])) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("dtype", "rows", "fan_in", "dim", "norms", "int8"),
    [
        ("float32", 3, 100, 64, True, False),
        ("float32", 3, 100, 16, True, False),
        ("bfloat16", 19, 100, 64, False, False),
        ("bfloat16", 5, 100, 128, True, True),
        ("bfloat16", 70, 1700, 128, True, False),
        ("bfloat16", 20, 3400, 64, False, True),
    ],
)
def test_project_qkv_is_linear_then_rotate(dtype, rows, fan_in, dim, norms, int8):
    shapes = (1, rows, fan_in), (10 * dim, fan_in), (fan_in,), (10 * dim,), (2, dim)
    (x, weight, gain, bias, gains), _ = normal(dtype, *shapes)
    angles = jnp.asarray(np.random.default_rng(1).uniform(0, 7, (1, rows, dim // 2)), jnp.float32)
    inputs = x, Int8.of(weight) if int8 else weight, jnp.cos(angles), jnp.sin(angles)
    options = {"kv_heads": 2, "gain": gain, "bias": bias * 8, "head_gains": gains if norms else None}
    fused, apart = (project_qkv(*inputs, **options, implementation=each) for each in ("triton", "xla"))
    assert [each.shape for each in fused] == [(1, rows, heads, dim) for heads in (6, 2, 2)]
    for actual, expected in zip(fused, apart, strict=True):
        assert relative_error(actual, np.asarray(expected, float)) < TOLERANCE[dtype]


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


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("rows", "size", "groups", "channels"), [(16, 2, 8, 16), (7, 3, 5, 6), (1, 2, 1, 16)])
def test_convolve_mixes_each_row_with_those_above_it(implementation, dtype, rows, size, groups, channels):
    shapes = (6, rows, groups * channels), (2, size, groups * channels), (6, rows, 2, size, groups)
    arrays, (x, base, changes) = normal(dtype, *shapes)
    expected = np.zeros_like(x)
    for row in range(rows):
        for back in range(min(size, row + 1)):
            expected[:, row] += (base[1, back] + changes[:, row, 1, back].repeat(channels, -1)) * x[:, row - back]
    assert relative_error(convolve(*arrays, 1, implementation=implementation), expected) < TOLERANCE[dtype]


def turns(rows, dim):
    angles = np.random.default_rng(1).uniform(0, 7, (rows, dim // 2)).astype(np.float32)
    return np.cos(angles), np.sin(angles)


# A function of some arrays and an implementation, and those arrays' shapes.
DIFFERENTIABLE = {
    "linear": (
        lambda x, weight, gain, bias, **how: linear(x, weight, gain=gain, bias=bias, gated=True, **how),
        [(19, 100), (70, 100), (100,), (70,)],
    ),
    "parts": (lambda *arrays, **how: linear_parts(*arrays, **how).sum(axis=0), [(19, 100), (70, 100)]),
    "norm": (add_and_norm, [(3, 101, 100), (2, 3, 101, 100), (100,)]),
    "sum": (lambda x, *rest, **how: add_linear(jnp.float32(x), *rest, **how), [(19, 70), (19, 100), (70, 100)]),
    "norm of a float32 sum": (
        lambda x, *rest, **how: add_and_norm(jnp.float32(x), *rest, **how),
        [(5, 100), (1, 5, 100), (100,)],
    ),
    "norm with no epsilon": (functools.partial(add_and_norm, eps=0), [(5, 100), (1, 5, 100), (100,)]),
    "wide norm": (add_and_norm, [(16, 4100), (1, 16, 4100), (4100,)]),
    "rotation": (lambda qkv, **how: rotate_qkv(qkv, *turns(21, 16), **how), [(21, 2, 3, 16)]),
    "normed rotation": (
        lambda qkv, gains, **how: rotate_qkv(qkv, *turns(37, 64), gains=gains, **how),
        [(37, 2, 5, 64), (2, 64)],
    ),
    "rotation with no epsilon": (
        lambda qkv, gains, **how: rotate_qkv(qkv, *turns(5, 16), gains=gains, eps=0, **how),
        [(5, 1, 3, 16), (2, 16)],
    ),
    "qkv": (
        lambda x, weight, gains, **how: project_qkv(x, weight, *turns(5, 32), kv_heads=2, head_gains=gains, **how),
        [(5, 100), (256, 100), (2, 32)],
    ),
    "convolution": (functools.partial(convolve, side=0), [(4, 16, 128), (2, 2, 128), (4, 16, 2, 2, 8)]),
    "odd convolution": (functools.partial(convolve, side=1), [(6, 7, 30), (2, 3, 30), (6, 7, 2, 3, 5)]),
}


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_kernel_has_the_gradient_of_its_reference(name, dtype):
    function, shapes = DIFFERENTIABLE[name]
    arrays, _ = normal(dtype, *shapes)

    @jax.jit(static_argnums=1)
    def gradients(arrays, implementation):
        def total(arrays):
            results = jax.tree.leaves(function(*arrays, implementation=implementation))
            weights, _ = normal(dtype, *(each.shape for each in results))
            return sum((each * weight[::-1]).sum() for each, weight in zip(results, weights, strict=True))

        return jax.grad(total)(arrays)

    exact = gradients([each.astype(jnp.float32) for each in arrays], "xla")
    for actual, expected in zip(gradients(arrays, "triton"), exact, strict=True):
        assert actual.dtype == dtype
        assert relative_error(actual, np.asarray(expected, float)) < 2 * TOLERANCE[dtype]


@pytest.mark.parametrize("form", [Int8.of, Packed.of], ids=["int8", "packed"])
def test_a_chain_of_products_holds_few_plain_copies_at_once(form):
    def chain(x, weights):
        return functools.reduce(functools.partial(linear, implementation="xla"), weights, x)

    def scratch(count):
        return jax.jit(chain).lower(x, [small] * count).compile().memory_analysis().temp_size_in_bytes

    (x, weight), (_, values) = normal("bfloat16", (40, 1024), (1024, 1024))
    small = form(weight)
    assert scratch(8) < 1.5 * scratch(2)
    gradient = jax.grad(lambda x: chain(x, [small]).sum())(x)
    assert relative_error(gradient[0], values.sum(axis=0)) < 2 * TOLERANCE["bfloat16"]
