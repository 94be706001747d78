"""The choice between kernel and reference, and the only import of Pallas's Triton backend."""

import math
import sys
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.extend.backend import get_backend
from jaxlib.triton import dialect

type Implementation = Literal["triton", "xla"] | None
type Ref = Any

# An H100's count. It only sizes grids, so kernels are correct on any card.
MULTIPROCESSORS = 132
# Triton's matrix product takes no shorter side.
MIN_BLOCK = 16

store = triton.store

# MLIR looks for Triton's dialect under this name, and would search the disk again for each pointer that it lowers.
sys.modules.setdefault("jaxlib.mlir.dialects.tt", dialect)


def on_gpu() -> bool:
    """Whether the code being traced will run on a GPU."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    return (getattr(device, "platform", device) or jax.default_backend()) in ("gpu", "cuda")


def small_shared_memory() -> bool:
    """Whether the card has less than the 227 KiB a block that the H100's tiles assume."""
    return on_gpu() and not 90 <= triton.get_gpu_info().compute_capability < 110


def runs_mosaic() -> bool:
    """Whether the card is a Hopper under CUDA 13. Some ptxas releases of CUDA 12 miscompile Mosaic's attention."""
    return (
        on_gpu() and triton.get_gpu_info().compute_capability == 90 and "cuda 12" not in get_backend().platform_version
    )


def uses_triton(implementation: Implementation) -> bool:
    if implementation not in ("triton", "xla", None):
        raise ValueError(f"implementation must be 'triton', 'xla' or None, not {implementation!r}")
    if jax.config.jax_enable_x64:
        raise ValueError("jax_enable_x64 is not supported; make this call inside `with jax.enable_x64(False):`")
    return on_gpu() if implementation is None else implementation == "triton"


def check_head_size(dim: int) -> None:
    if dim not in (16, 32, 64, 128, 256):
        raise ValueError(f"the kernels take head sizes 16, 32, 64, 128 and 256, not {dim}; use implementation='xla'")


def launch(
    kernel: Callable[..., None],
    outputs: Any,
    *,
    name: str,
    grid: tuple[int, ...],
    warps: int,
    stages: int = 1,
    in_place: int = 0,
) -> Callable[..., Any]:
    """A kernel over whole arrays: compiled on a GPU, interpreted elsewhere.

    The first `in_place` outputs start as the first inputs.
    """
    return pl.pallas_call(
        kernel,
        outputs,
        grid=grid,
        name=name,
        input_output_aliases={index: index for index in range(in_place)},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=not on_gpu(),
    )


def with_gradient_of[Result](reference: Callable[..., Result], fast: Callable[..., Result]) -> Callable[..., Result]:
    """`fast`, differentiated as `reference`, which must compute the same function of the same arrays."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda arrays, tangents: (function(*arrays), jax.jvp(reference, arrays, tangents)[1]))
    return function


def block_size(size: int, limit: int) -> int:
    """The least legal block that covers `size`, or `limit` if that is smaller."""
    return min(max(pl.next_power_of_2(size), MIN_BLOCK), limit)


def block(index: int | Array, size: int, total: int, together: int = 1) -> tuple[Any, Array]:
    """The slice for block `index` of an axis, and which of its elements exist if blocks are taken `together`."""
    start = jnp.asarray(index * size)  # Pallas refuses a static slice that overhangs, even if it is masked.
    return pl.ds(start, size), start + jnp.arange(size) < total if total % (size * together) else jnp.ones(size, bool)


def load(ref: Ref, mask: Array | None = None, other: float = 0) -> Array:
    """Reads `ref`, with `other` where `mask` is false."""
    return triton.load(ref, mask=mask, other=None if mask is None else jnp.asarray(other, ref.dtype))


def load_tile(ref: Ref, rows: Any, has_row: Array, index: Array, size: int) -> Array:
    """Block `index` of a matrix's columns, for a slice of its rows."""
    columns, has_column = block(index, size, ref.shape[1])
    return load(ref.at[rows, columns], has_row[:, None] & has_column[None, :])


def precision(dtype: Any) -> lax.Precision | None:
    """float32 is the exact mode, so it must not fall to TF32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def dot(a: Array, b: Array, *, transpose_b: bool = False) -> Array:
    """A matrix product accumulated in float32."""
    contract = ((1,), (int(transpose_b),)), ((), ())
    return lax.dot_general(a, b, contract, precision(a.dtype), preferred_element_type=jnp.float32)


def exp2(x: Array) -> Array:
    """2**x for float32, in one instruction: the library's version spends more on subnormal results."""
    return _approximate("ex2", x) if on_gpu() else jnp.exp2(x)


def log(x: Array) -> Array:
    """For a float32 array, in two instructions. Near 1 the error is 2e-7 absolute, rather than relative."""
    return _approximate("lg2", x) * math.log(2) if on_gpu() else jnp.log(x)


def _approximate(instruction: str, x: Array) -> Array:
    return assembly(f"{instruction}.approx.ftz.f32 $0, $1;", [x], x.dtype)


def assembly(code: str, inputs: list[Array], dtype: Any) -> Array:
    """Applies PTX from registers $1, $2 and so on to $0. Each holds one float32, or two elements of 16 bits."""
    pack, like = 4 // inputs[0].dtype.itemsize, [jax.ShapeDtypeStruct(inputs[0].shape, dtype)]
    kinds = "=" + ",".join(("f" if pack == 1 else "r") * (1 + len(inputs)))
    return triton.elementwise_inline_asm(code, args=inputs, constraints=kinds, pack=pack, result_shape_dtypes=like)[0]


def barrier() -> None:
    """Orders a program's writes to memory before its other threads' reads."""
    if on_gpu():
        triton.debug_barrier()


def only_if[Result](
    condition: Array, compute: Callable[[], Result], otherwise: Any, shape: tuple[int, ...] = ()
) -> Result:
    """`compute()`, or else the floats `otherwise`. Triton cannot return a bare constant from a branch."""
    return lax.cond(
        condition, compute, lambda: jax.tree.map(lambda value: jnp.full(shape, value, jnp.float32) + 0, otherwise)
    )
