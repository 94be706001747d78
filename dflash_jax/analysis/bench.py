"""Times an engine's drafter beside plain and n-gram decoding, on the same prompts and seeds."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from dflash_jax.analysis.bench_report import BenchReport, Call, Measurement
from dflash_jax.analysis.workload import Batch, Workload
from dflash_jax.drafters import Drafter, NGram
from dflash_jax.engine import Engine
from dflash_jax.engine.intake import Prompt
from dflash_jax.engine.text import Conversation
from dflash_jax.sampling import CoinRule, SamplingParams, accept_equal
from pallas_kernels import Int8

_NAMES = {Drafter: "plain", NGram: "n-gram"}
_REHEARSAL_TOKENS = 32


def bench(
    engine: Engine,
    prompts: Sequence[Prompt | Conversation],
    params: SamplingParams | None = None,
    *,
    batch: int = 1,
    negative_prompt: Prompt | Conversation | None = None,
    **options: Any,
) -> BenchReport:
    """Runs the prompts with plain decoding, with n-gram drafts and with `engine`. Print the result for a table.

    Args:
        engine: Runs as it is. The other two decoders borrow its target's weights.
        prompts: Raw texts, id lists or conversations. Each is checked before any runs.
        params: None takes the model's own. Prompt i takes the seed plus i.
        batch: How many prompts run together, in their order.
        negative_prompt: For guidance: what every prompt is steered away from.
        **options: For the chat template, such as `enable_thinking=False`.
    """
    workload = Workload.create(engine, prompts, params, batch, negative_prompt, options)

    def decoder(drafter: Drafter) -> Engine:
        if type(drafter) is type(engine.drafter):
            return engine
        return workload.engine(engine, drafter, tree="auto", accept_rule=accept_equal)

    decoders: list[Measurement] = []
    plain: list[Call] = []
    for kind, drafter in {type(each): each for each in (Drafter(), NGram(), engine.drafter)}.items():
        name = _NAMES.get(kind, kind.__name__)
        # Nothing keeps a borrowing engine, so its KV pool is freed before the next is made.
        warmup_seconds, calls = _run(name, decoder(drafter), workload)
        plain = plain or calls
        decoders.append(Measurement.of(name, calls, warmup_seconds, plain))

    lossy = {
        "int8 weights in every decoder": isinstance(getattr(engine.target, "head", None), Int8),
        "the coin rule's thresholds": isinstance(engine.accept_rule, CoinRule) and engine.accept_rule.lossy,
    }
    return BenchReport(
        prompts=len(prompts),
        batch=len(workload.batches[0].prompts),
        device=next(iter(jnp.asarray(engine.target.embedding).devices())).device_kind,
        dtype=engine.target.embedding.dtype.name,
        seed=None if workload.params.greedy else workload.params.seed,
        lossy=[cause for cause, applies in lossy.items() if applies],
        decoders=decoders,
        tree=engine.tree,
    )


def _run(name: str, engine: Engine, workload: Workload) -> tuple[float, list[Call]]:
    """The seconds spent compiling beforehand, and the timed calls."""
    warmup_seconds = sum(_warm_up(engine, batch) for batch in workload.one_of_each_shape(engine.limits))
    engine.clear_prefix_cache()  # Or the rehearsed prompts would skip their prefill.
    calls: list[Call] = []
    for batch in workload.batches:
        calls.append(_call(engine, batch))
        batch.require_success(name, calls[-1].completions)
    return warmup_seconds, calls


def _warm_up(engine: Engine, batch: Batch) -> float:
    """Compiles, and then rehearses, because a program's first run also pays to set it up on the device."""
    started = time.perf_counter()
    engine.warmup(len(batch.prompts), batch.longest, batch.params[0])
    seconds = time.perf_counter() - started
    most = min(batch.params[0].max_new_tokens, _REHEARSAL_TOKENS)
    fewest = min(batch.params[0].min_new_tokens, most)
    brief = [dataclasses.replace(each, min_new_tokens=fewest, max_new_tokens=most) for each in batch.params]
    return seconds + _call(engine, dataclasses.replace(batch, params=brief)).compile_seconds


def _call(engine: Engine, batch: Batch) -> Call:
    told, early = collections.Counter[int](), 0

    def before_step() -> None:
        nonlocal early
        if len(told) < len(batch.prompts):
            early = told.total() - len(told)

    started = time.perf_counter()
    completions = engine.generate(
        batch.prompts,
        batch.params,
        negative_prompts=batch.negatives,
        on_token=(lambda index, _: told.update([index])) if len(batch.prompts) > 1 else None,
        cancelled=before_step,
        progress=False,
    )
    return Call(completions, time.perf_counter() - started, early)
