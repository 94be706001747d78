"""From a fused QKV projection to attention's inputs: per-head norms, RoPE and the split."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Float32

from pallas_kernels import backend, checks
from pallas_kernels.backend import Implementation, Ref


class Rotation(NamedTuple):
    """Arrays outside a kernel, references inside it."""

    cos: Any
    sin: Any
    gains: Any

    @classmethod
    def of(cls, cos: Array, sin: Array, gains: Array | None, rows: Sequence[int], dim: int) -> Self:
        """Checks the shapes, and flattens the rows."""
        if not cos.shape == sin.shape == (*rows, dim // 2):
            raise ValueError(f"cos and sin must have shape {(*rows, dim // 2)}, not {cos.shape} and {sin.shape}")
        checks.shapes(gains=(gains, (2, dim)))
        return cls(cos.reshape(-1, dim // 2), sin.reshape(-1, dim // 2), gains)

    def storer(
        self, refs: Sequence[Ref], rows: Any, has_row: Array, kv_head: Array, member: Array, sides: list, eps: float
    ) -> Callable[[list[Array]], None]:
        """In a kernel: loads what one head needs now, and returns a function that turns and stores its two sides."""
        queries_ref, keys_ref, values_ref = refs
        (_, _, group, dim), present = queries_ref.shape, has_row[:, None]
        cos, sin = (backend.load(ref.at[rows, sides[0]], present) for ref in (self.cos, self.sin))
        gains = None
        if self.gains is not None:
            gains = [self.gains[(member >= group).astype(jnp.int32), side][None, :] for side in sides]

        def store(halves: list[Array]) -> None:
            for side, plain, turned in zip(sides, halves, _turn(halves, gains, cos, sin, eps, dim), strict=True):
                result = jnp.where(member > group, plain, turned).astype(keys_ref.dtype)
                backend.store(queries_ref.at[rows, kv_head, member, side], result, mask=present & (member < group))
                backend.store(keys_ref.at[rows, kv_head, side], result, mask=present & (member == group))
                backend.store(values_ref.at[rows, kv_head, side], result, mask=present & (member > group))

        return store


def rotate_qkv(
    qkv: Float[Array, "*rows kv_heads group_plus_2 dim"],
    cos: Float32[Array, "*rows half_dim"],
    sin: Float32[Array, "*rows half_dim"],
    *,
    gains: Float[Array, "2 dim"] | None = None,
    eps: float = 1e-6,
    implementation: Implementation = None,
) -> tuple[Float[Array, "*rows heads dim"], Float[Array, "*rows kv_heads dim"], Float[Array, "*rows kv_heads dim"]]:
    """Queries, keys and values from a projection that holds each KV head's queries, then its key, then its value.

    `gains` are those of the query and key RMS norms, if the model has them. Channel j turns with channel
    j + dim / 2. The arithmetic is float32.
    """
    *rows, kv_heads, members, dim = qkv.shape
    rotation = Rotation.of(cos, sin, gains, rows, dim)
    rotate = _triton if backend.uses_triton(implementation) else _reference
    return split_heads(rotate(qkv.reshape(-1, kv_heads, members, dim), rotation, eps), rows)


def split_heads(flat: Sequence[Array], rows: Sequence[int]) -> tuple[Array, Array, Array]:
    """Gives queries, keys and values their rows' shape back, with one axis of heads."""
    queries, keys, values = (each.reshape(*rows, math.prod(each.shape[1:-1]), each.shape[-1]) for each in flat)
    return queries, keys, values


def _turn(halves: list[Array], gains: list[Array] | None, cos: Array, sin: Array, eps: float, dim: int) -> list[Array]:
    low, high = (half.astype(jnp.float32) for half in halves)
    if gains is not None:
        scale = lax.rsqrt((low * low + high * high).sum(axis=-1) / dim + eps)[..., None]
        low, high = low * scale * gains[0].astype(jnp.float32), high * scale * gains[1].astype(jnp.float32)
    return [half.astype(halves[0].dtype) for half in (low * cos - high * sin, high * cos + low * sin)]


@jax.jit(static_argnames="eps")
def _reference(qkv: Array, rotation: Rotation, eps: float) -> tuple[Array, ...]:
    (cos, sin, gains), group, dim = rotation, qkv.shape[2] - 2, qkv.shape[3]
    by_member = None if gains is None else jnp.split(gains[jnp.array([0] * group + [1])], 2, axis=-1)
    halves = _turn(jnp.split(qkv[:, :, :-1], 2, axis=-1), by_member, cos[:, None, None], sin[:, None, None], eps, dim)
    turned = jnp.concatenate(halves, axis=-1)
    return turned[:, :, :-1], turned[:, :, -1], qkv[:, :, -1]


def _kernel(qkv_ref: Ref, rotation: Rotation, *output_refs: Ref, block_rows: int, eps: float) -> None:
    """One head of a block of rows."""
    size, _, _, dim = qkv_ref.shape
    member, kv_head = pl.program_id(1), pl.program_id(2)
    rows, has_row = backend.block(pl.program_id(0), block_rows, size)
    sides = [pl.ds(0, dim // 2), pl.ds(dim // 2, dim // 2)]
    store = rotation.storer(output_refs, rows, has_row, kv_head, member, sides, eps)
    store([backend.load(qkv_ref.at[rows, kv_head, member, side], has_row[:, None]) for side in sides])


@jax.jit(static_argnames="eps")
def _triton(qkv: Array, rotation: Rotation, eps: float) -> tuple[Array, ...]:
    size, kv_heads, members, dim = qkv.shape
    backend.check_head_size(dim)
    block_rows = backend.block_size(size // 16, 64)
    keys = jax.ShapeDtypeStruct((size, kv_heads, dim), qkv.dtype)
    return backend.launch(
        functools.partial(_kernel, block_rows=block_rows, eps=eps),
        (jax.ShapeDtypeStruct((size, kv_heads, members - 2, dim), qkv.dtype), keys, keys),
        name="rotate_qkv",
        grid=(pl.cdiv(size, block_rows), members, kv_heads),
        warps=4,
    )(qkv, rotation)
