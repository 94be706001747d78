import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import span_attention
from tests.doubles import relative_error


def dense(queries, keys, values, spans):
    key = np.arange(len(keys))
    visible = ((spans[:, 0, :, None] <= key) & (key < spans[:, 1, :, None])).any(axis=0)
    keys, values = (each.repeat(queries.shape[1] // keys.shape[1], axis=1) for each in (keys, values))
    weights = jnp.exp(jnp.einsum("qhd,khd->hqk", queries, keys) / keys.shape[2] ** 0.5) * visible
    return jnp.einsum("hqk,khd->qhd", weights / (weights.sum(axis=2, keepdims=True) + 1e-9), values)


def spans_of(kind, rng):
    row = np.arange(300)
    if kind == "packed texts":
        return np.array([[row // 170 * 170, row + 1]])
    if kind == "blocks":
        anchors, first = np.sort(rng.integers(130, size=30)).repeat(10), 130 + row // 10 * 10
        return np.array([[np.maximum(anchors - 70, 0), anchors], [first, first + 10]])
    spans = np.sort(rng.integers(-20, 450, size=(4, 300)), axis=0).reshape(2, 2, 300)
    return np.where((row < 130) | (row % 7 == 0), 9, spans)


@pytest.mark.parametrize(
    ("dtype", "dim", "limit"), [("float32", 16, 1e-5), ("bfloat16", 64, 0.01), ("bfloat16", 128, 0.01)]
)
@pytest.mark.parametrize("kind", ["packed texts", "blocks", "random, some empty"])
def test_the_output_and_gradients_match_a_dense_mask(implementation, kind, dtype, dim, limit):
    rng = np.random.default_rng(0)
    spans, shapes = spans_of(kind, rng), [(300, 6), (430, 2), (430, 2), (300, 6)]
    *qkv, cotangent = (jnp.asarray(rng.standard_normal((*shape, dim)), dtype) for shape in shapes)

    def results(attend, dtype):
        output, pull = jax.vjp(lambda *qkv: attend(*qkv, spans), *(each.astype(dtype) for each in qkv))
        return output, *pull(cotangent.astype(dtype))

    with jax.default_matmul_precision("highest"):
        expected = results(dense, "float32")
    actual = results(lambda *inputs: span_attention(*inputs, implementation=implementation), dtype)
    assert max(map(relative_error, actual, expected)) < limit


def test_bad_shapes_are_named():
    rows = jnp.zeros((4, 3, 16))
    with pytest.raises(ValueError, match="spans must have shape"):
        span_attention(rows, rows, rows, jnp.zeros((1, 4, 2), int))
    with pytest.raises(ValueError, match="3 query heads"):
        span_attention(rows, rows[:, :2], rows[:, :2], jnp.zeros((1, 2, 4), int))
