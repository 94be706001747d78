"""Checks on what an engine is given, other than its sizes."""

from typing import Any

from dflash_jax import checks
from dflash_jax.drafters import Drafter
from dflash_jax.models import is_stateful
from pallas_kernels.best_first import MAX_NODES


def check_options(tree: Any = None, quantize: Any = None, pack: Any = False, **others: Any) -> None:
    """Those that need no model, so that a bad one need not wait for the weights."""
    if tree not in ("auto", None):
        checks.integer("tree, unless it is 'auto' or None,", tree, 1, MAX_NODES)
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize must be 'int8' or None, not {quantize!r}")
    if checks.flag("pack", pack) and quantize:
        raise ValueError("pack keeps the weights exact and quantize rounds them, so choose one")


def check_parts(target: Any, drafter: Any, accept_rule: Any, tree: Any) -> None:
    """That each is of its kind, and that they suit one another."""
    if not hasattr(target, "embedding"):
        raise ValueError(f"Engine takes a loaded target, not {target!r}; Engine.from_pretrained loads one")
    for option, given in {"drafter": drafter, "accept_rule": accept_rule}.items():
        if isinstance(given, type):
            raise ValueError(f"{option} is the class {given.__name__}; give an instance, {given.__name__}(...)")
    if not isinstance(drafter, Drafter):
        raise ValueError(f"a drafter object must subclass dflash_jax.Drafter, and {type(drafter)} does not")
    if not callable(accept_rule):
        raise ValueError(f"accept_rule must be a function, not {accept_rule!r}")
    if is_stateful(target) and tree not in ("auto", None):
        raise ValueError(f"{type(target).__name__} verifies only chains; use tree='auto' or None, not {tree}")
    drafter.check(target)
    for tap in drafter.taps:
        checks.integer("a layer that the drafter taps", tap, -1, target.layer_count - 1)
