"""From the residual stream to attention's inputs in one launch: the QKV projection, per-head norms and RoPE."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32

from pallas_kernels import backend
from pallas_kernels.backend import Implementation, Ref
from pallas_kernels.linear import linear
from pallas_kernels.product import Product
from pallas_kernels.rotary import Rotation, rotate_qkv, split_heads
from pallas_kernels.tiles import Tiles, choose_tiles
from pallas_kernels.weights import Weight


def project_qkv(
    inputs: Float[Array, "*rows fan_in"],
    weight: Weight,
    cos: Float32[Array, "*rows half_dim"],
    sin: Float32[Array, "*rows half_dim"],
    *,
    kv_heads: int,
    gain: Float[Array, " fan_in"] | None = None,
    head_gains: Float[Array, "2 dim"] | None = None,
    eps: float = 1e-6,
    bias: Float[Array, " fan_out"] | None = None,
    implementation: Implementation = None,
) -> tuple[Float[Array, "*rows heads dim"], Float[Array, "*rows kv_heads dim"], Float[Array, "*rows kv_heads dim"]]:
    """`rotate_qkv` of `linear`."""
    x, rows, dim = Product.of(inputs, weight, gain, bias), inputs.shape[:-1], 2 * cos.shape[-1]
    members, rest = divmod(weight.shape[0], kv_heads * dim)
    if rest or members < 3:
        raise ValueError(f"{weight.shape[0]} outputs are not the queries, keys and values of {kv_heads} heads of {dim}")
    rotation = Rotation.of(cos, sin, head_gains, rows, dim)
    tiles = choose_tiles(x.inputs, weight, "rotated", implementation)

    def apart(x: Product, rotation: Rotation) -> tuple[Array, ...]:
        qkv = linear(x.inputs, x.weight, gain=x.gain, eps=eps, bias=x.bias, implementation=implementation)
        qkv, (cos, sin, gains) = qkv.reshape(-1, kv_heads, members, dim), rotation
        return rotate_qkv(qkv, cos, sin, gains=gains, eps=eps, implementation=implementation)

    # A norm needs a whole head in one program, and a large head's tiles would not fit.
    if tiles is None or dim not in (32, 64, 128):
        return split_heads(apart(x, rotation), rows)

    def fused(x: Product, rotation: Rotation) -> tuple[Array, ...]:
        flat = _triton(x.for_kernel(eps), rotation, kv_heads, eps, _fit_head(tiles, dim, head_gains is not None))
        return split_heads(flat, [len(x.inputs)])

    return split_heads(backend.with_gradient_of(apart, fused)(x, rotation), rows)


def _fit_head(tiles: Tiles, dim: int, whole: bool) -> Tiles:
    outputs = dim // 2 if whole else min(tiles.outputs, dim // 2)
    if outputs <= tiles.outputs:
        return tiles._replace(outputs=outputs, warps=min(tiles.warps, outputs // 16))
    return tiles._replace(outputs=outputs, inputs=min(tiles.inputs, 128), warps=4, stages=min(tiles.stages, 4))


def _kernel(x: Product, rotation: Rotation, *output_refs: Ref, eps: float, tiles: Tiles) -> None:
    """A block of one head's low channels, and the high ones that turn with them, for a block of rows."""
    rows, _, group, dim = output_refs[0].shape
    head, row_block, first = pl.program_id(0), pl.program_id(1), pl.program_id(2) * tiles.outputs
    row, has_row = backend.block(row_block, tiles.rows, rows)
    sides = [pl.ds(first + side * dim // 2, tiles.outputs) for side in range(2)]
    store = rotation.storer(output_refs, row, has_row, lax.div(head, group + 2), lax.rem(head, group + 2), sides, eps)
    store(x.blocks(row_block, [head * dim + side.start for side in sides], jnp.ones(tiles.outputs, bool), eps, tiles))


@jax.jit(static_argnames=("kv_heads", "eps", "tiles"))
def _triton(x: Product, rotation: Rotation, kv_heads: int, eps: float, tiles: Tiles) -> tuple[Array, ...]:
    rows, dim = len(x.inputs), 2 * rotation.cos.shape[1]
    heads = x.weight.shape[0] // dim
    keys = jax.ShapeDtypeStruct((rows, kv_heads, dim), x.inputs.dtype)
    return backend.launch(
        functools.partial(_kernel, eps=eps, tiles=tiles),
        (keys.update(shape=(rows, kv_heads, heads // kv_heads - 2, dim)), keys, keys),
        name="project_qkv",
        grid=(heads, pl.cdiv(rows, tiles.rows), dim // 2 // tiles.outputs),
        warps=tiles.warps,
        stages=tiles.stages,
    )(x, rotation)
