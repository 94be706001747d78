"""From a fused QKV projection to attention's inputs: per-head norms, RoPE and the split."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
        cos, sin = lax.stop_gradient((cos, sin))
        return cls(cos.reshape(-1, dim // 2), sin.reshape(-1, dim // 2), gains)

    def read(self, rows: Any, present: Array, member: Array, group: int, sides: list) -> tuple[Array, Array, Any]:
        """In a kernel: the cosines, the sines, and any gains for each side of one head."""
        cos, sin = (backend.load(ref.at[rows, sides[0]], present) for ref in (self.cos, self.sin))
        if self.gains is None:
            return cos, sin, None
        return cos, sin, [self.gains[(member >= group).astype(jnp.int32), side][None, :] for side in sides]

    def storer(
        self, refs: Sequence[Ref], rows: Any, has_row: Array, kv_head: Array, member: Array, sides: list, eps: float
    ) -> Callable[[list[Array]], None]:
        """In a kernel: loads what one head needs now, and returns a function that turns and stores its two sides."""
        (_, _, group, dim), present = refs[0].shape, has_row[:, None]
        cos, sin, gains = self.read(rows, present, member, group, sides)

        def store(halves: list[Array]) -> None:
            for side, plain, turned in zip(sides, halves, _turn(halves, gains, cos, sin, eps, dim), strict=True):
                result = jnp.where(member > group, plain, turned).astype(refs[0].dtype)
                for ref, own in _homes(refs, rows, kv_head, member, side):
                    backend.store(ref, result, mask=present & own)

        return store


def _homes(refs: Sequence[Ref], rows: Any, kv_head: Array, member: Array, side: Any) -> Iterator[tuple[Ref, Array]]:
    """A head's place among the queries, the keys and the values, each with whether it belongs there."""
    (queries_ref, keys_ref, values_ref), group = refs, refs[0].shape[2]
    yield queries_ref.at[rows, kv_head, member, side], member < group
    yield keys_ref.at[rows, kv_head, side], member == group
    yield values_ref.at[rows, kv_head, side], member > group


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
    j + dim / 2. The arithmetic is float32, and the angles count as constants in a gradient.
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


def _place(qkv_ref: Ref, block_rows: int) -> tuple[Any, Array, Array, Array, list]:
    """A program takes one head of a block of rows: those, which of them exist, its KV head, member and two sides."""
    (size, _, _, dim), member, kv_head = qkv_ref.shape, pl.program_id(1), pl.program_id(2)
    rows, has_row = backend.block(pl.program_id(0), block_rows, size)
    return rows, has_row, kv_head, member, [pl.ds(0, dim // 2), pl.ds(dim // 2, dim // 2)]


def _kernel(qkv_ref: Ref, rotation: Rotation, *output_refs: Ref, block_rows: int, eps: float) -> None:
    rows, has_row, kv_head, member, sides = _place(qkv_ref, block_rows)
    store = rotation.storer(output_refs, rows, has_row, kv_head, member, sides, eps)
    store([backend.load(qkv_ref.at[rows, kv_head, member, side], has_row[:, None]) for side in sides])


def _gradient_kernel(
    qkv_ref: Ref, rotation: Rotation, cotangent_refs: Any, *refs: Ref, block_rows: int, eps: float
) -> None:
    """It also writes the program's share of the gains' gradient."""
    rows, has_row, kv_head, member, sides = _place(qkv_ref, block_rows)
    (_, _, members, dim), present, (gradient_ref, share_ref) = qkv_ref.shape, has_row[:, None], refs
    cos, sin, gains = rotation.read(rows, present, member, members - 2, sides)

    def cotangent(side: Any) -> Array:
        each = (backend.load(ref, present & own) for ref, own in _homes(cotangent_refs, rows, kv_head, member, side))
        return functools.reduce(jnp.add, each).astype(jnp.float32)

    halves = [backend.load(qkv_ref.at[rows, kv_head, member, side], present).astype(jnp.float32) for side in sides]
    gains = gains and [jnp.broadcast_to(gain.astype(jnp.float32), halves[0].shape) for gain in gains]
    cotangents = [cotangent(side) for side in sides]
    of_halves, of_gains = jax.vjp(functools.partial(_turn, cos=cos, sin=sin, eps=eps, dim=dim), halves, gains)[1](
        cotangents
    )
    for index, side in enumerate(sides):
        result = jnp.where(member == members - 1, cotangents[index], of_halves[index]).astype(gradient_ref.dtype)
        backend.store(gradient_ref.at[rows, kv_head, member, side], result, mask=present)
        if of_gains:
            share_ref[member, pl.program_id(0), kv_head, side] = jnp.where(present, of_gains[index], 0.0).sum(axis=0)


def _grid(qkv: Array) -> tuple[int, tuple[int, int, int]]:
    size, kv_heads, members, _ = qkv.shape
    block_rows = backend.block_size(size // 16, 64)
    return block_rows, (pl.cdiv(size, block_rows), members, kv_heads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _triton(qkv: Array, rotation: Rotation, eps: float) -> tuple[Array, ...]:
    return _forward(qkv, rotation, eps)


@jax.jit(static_argnames="eps")
def _forward(qkv: Array, rotation: Rotation, eps: float) -> tuple[Array, ...]:
    (size, kv_heads, members, dim), (block_rows, grid) = qkv.shape, _grid(qkv)
    backend.check_head_size(dim)
    keys = jax.ShapeDtypeStruct((size, kv_heads, dim), qkv.dtype)
    return backend.launch(
        functools.partial(_kernel, block_rows=block_rows, eps=eps),
        (jax.ShapeDtypeStruct((size, kv_heads, members - 2, dim), qkv.dtype), keys, keys),
        name="rotate_qkv",
        grid=grid,
        warps=4,
    )(qkv, rotation)


@jax.jit(static_argnums=0)
def _backward(eps: float, saved: tuple[Array, Rotation], cotangents: tuple[Array, ...]) -> tuple[Array, Rotation]:
    qkv, rotation = saved
    (_, kv_heads, members, dim), (block_rows, grid) = qkv.shape, _grid(qkv)
    of_qkv, shares = backend.launch(
        functools.partial(_gradient_kernel, block_rows=block_rows, eps=eps),
        (
            jax.ShapeDtypeStruct(qkv.shape, qkv.dtype),
            jax.ShapeDtypeStruct((members, grid[0], kv_heads, dim), "float32"),
        ),
        name="rotate_qkv_gradient",
        grid=grid,
        warps=4,
    )(qkv, rotation, cotangents)
    if rotation.gains is None:
        return of_qkv, Rotation(None, None, None)
    by_member = shares.sum(axis=(1, 2))
    of_gains = jnp.stack([by_member[:-2].sum(axis=0), by_member[-2]])
    return of_qkv, Rotation(None, None, of_gains.astype(rotation.gains.dtype))


_triton.defvjp(lambda qkv, rotation, eps: (_forward(qkv, rotation, eps), (qkv, rotation)), _backward)
