"""The drafter that training starts from: a new one, or an old one with any new parts added."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any, override

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from dflash_jax.drafters import DFlash
from dflash_jax.drafters.dflash_files import assemble, default_taps
from dflash_jax.drafters.export import drafter_options, drafter_tensors
from dflash_jax.drafters.layouts import FAMILY_KEYS
from dflash_jax.engine.text import Tokenizer
from dflash_jax.models import Llama, mesh_of
from dflash_jax.models.checkpoint import Tensors
from dflash_jax.models.decoder_files import decoder_options
from dflash_jax.training.recipe import Recipe

_DEVIATION = 0.02
_LAYERS, _BLOCK_SIZE = 5, 16


def starting_drafter(
    target: Llama, recipe: Recipe, init: DFlash | None = None, tokenizer: Tokenizer | None = None
) -> DFlash:
    """The tokenizer only helps to choose a mask token."""
    if mesh_of(target) is not None:
        raise ValueError("training needs a whole target, not a tensor-parallel one; give the mesh to train instead")
    options = _new_options(target, recipe, tokenizer) if init is None else drafter_options(init)
    family = recipe.family or options["family"]
    if family != options["family"] and options["family"] != "dflash":
        raise ValueError(f"a {options['family']} drafter cannot become a {family} one")
    if recipe.rank and family == "dflash":
        raise ValueError("rank has no effect on the dflash family")
    if init is None and family == "dspark":
        options["sample_from_anchor"] = True
    chosen = {
        "layers": ("num_hidden_layers", recipe.layers),
        "mlp_size": ("intermediate_size", recipe.mlp_size),
        "taps": ("target_layer_ids", recipe.taps and list(recipe.taps)),
        "mask_token_id": ("mask_token_id", recipe.mask_token_id),
        "rank": ("selector_rank" if family == "dflash2" else "markov_rank", recipe.rank),
    }
    for name, (key, value) in chosen.items():
        if value is not None and options.setdefault(key, value) != value:
            raise ValueError(f"{name} is {options[key]} in the drafter to start from, and cannot become {value}")
    options = FAMILY_KEYS[family] | options | {"family": family}
    options["block_size"] = recipe.block_size or options["block_size"]
    tensors = _Tensors({} if init is None else _tensors_of(init), target.embedding.dtype, recipe.seed)
    drafter = assemble(options, lambda dtype: tensors, target, target.decoder.config.implementation)
    return drafter if init is None else drafter.replace(mask_embedding=init.mask_embedding)


def _new_options(target: Llama, recipe: Recipe, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Layers of the target's shape, with full attention."""
    config = target.decoder.config
    windows, mask = (None,) * (recipe.layers or _LAYERS), recipe.mask_token_id
    config = dataclasses.replace(config, windows=windows, mlp_size=recipe.mlp_size or config.mlp_size)
    return decoder_options(config) | {
        "family": "dflash",
        "vocab_size": len(target.embedding),
        "block_size": _BLOCK_SIZE,
        "target_layer_ids": list(recipe.taps or default_taps(target.layer_count)),
        "mask_token_id": _unused_token(len(target.embedding), tokenizer) if mask is None else mask,
    }


def _unused_token(vocab_size: int, tokenizer: Tokenizer | None) -> int:
    """Any id would do, for a mask differs from an anchor by its place, but one that no text holds is best."""
    if tokenizer is None:
        return vocab_size - 1
    named, spare = tokenizer.wrapped, tokenizer.size if tokenizer.size < vocab_size else None
    choices = named.mask_token_id, spare, named.pad_token_id, named.eos_token_id, vocab_size - 1
    return next(token for token in choices if token is not None)


def _tensors_of(drafter: DFlash) -> dict[str, Array]:
    ids = drafter.head_token_ids
    return drafter_tensors(drafter) | ({} if ids is None else {"d2t": ids - jnp.arange(len(ids))})


@dataclasses.dataclass
class _Tensors(Tensors):
    """Stands in for a file, and makes whatever it is not given. A new convolution or Markov head changes nothing."""

    given: Mapping[str, Array]
    dtype: DTypeLike
    seed: int

    @override
    def __contains__(self, name: str) -> bool:
        return name in self.given

    @override
    def take(self, name: str, *shape: int, dtype: DTypeLike | None = None) -> Array:
        if name in self.given:
            return self.given[name].astype(dtype or self.dtype)
        values = np.zeros(shape, np.float32)
        if name.endswith("norm.weight"):
            values[:] = 1
        elif name.endswith("base_kernel"):
            values[:, 0] = 1
        elif not any(part in name for part in ("kernel_projection", "markov_w2", "confidence_head")):
            random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
            values = random.standard_normal(shape, np.float32) * _DEVIATION
        return jnp.asarray(values.astype(self.dtype))

    @override
    def finish(self, *, unused: tuple[str, ...] = ()) -> None:
        pass
