"""From a checkpoint to the target of its family."""

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dflash_jax.models.checkpoint import Checkpoint, Source
from dflash_jax.models.deepseek import DeepseekV4
from dflash_jax.models.deepseek.files import read_deepseek
from dflash_jax.models.llama import Llama
from dflash_jax.models.llama_files import read_llama
from dflash_jax.sharding import line_of
from pallas_kernels import Implementation, backend

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
}


def load_target(
    source: Source | Checkpoint,
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    mesh: Mesh | None = None,
) -> Llama | DeepseekV4:
    """Loads a hub id or folder. `dtype` defaults to bfloat16 on a GPU and float32 elsewhere.

    With a `mesh`, a model of the Llama family is tensor-parallel, and each device is sent only its part.
    """
    if dtype is None:
        dtype = "bfloat16" if backend.on_gpu() else "float32"
    if dtype not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
        raise ValueError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}")
    backend.uses_triton(implementation)
    checkpoint = Checkpoint.of(source)
    config = checkpoint.config
    family = str(config.get("model_type"))
    architectures = config.get("architectures") or [_ARCHITECTURES.get(family)]
    if family not in _ARCHITECTURES or architectures != [_ARCHITECTURES[family]]:
        raise ValueError(
            f"architecture {config.get('architectures')} (model_type {family!r}) is not supported as a target; "
            f"use one of {', '.join(_ARCHITECTURES.values())}"
        )
    if family != "deepseek_v4":
        return read_llama(checkpoint, jnp.dtype(dtype), implementation, line_of(mesh))
    if mesh is not None:
        raise ValueError("mesh is not supported for DeepSeek-V4, only for Llama, Qwen2 and Qwen3")
    return read_deepseek(checkpoint, jnp.dtype(dtype), implementation)
