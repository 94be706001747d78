"""From a model to a drafter in one call."""

import dataclasses
import hashlib
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from dflash_jax import checks, files
from dflash_jax.capture import Header, Record
from dflash_jax.capture.shards import Shard, shard_paths
from dflash_jax.drafters import DFlash, NGram, load_drafter, save_drafter
from dflash_jax.drafters.export import FILES, drafter_config, drafter_options, drafter_tensors
from dflash_jax.engine import Engine
from dflash_jax.models import Llama
from dflash_jax.models.checkpoint import Source, read_json
from dflash_jax.sharding import check_no_other, flattened
from dflash_jax.training import data, devices
from dflash_jax.training.answers import Answerer
from dflash_jax.training.data import Prompts
from dflash_jax.training.folder import REPORT, RunFolder
from dflash_jax.training.interrupts import held_interrupt
from dflash_jax.training.loop import Loop
from dflash_jax.training.programs import Programs
from dflash_jax.training.recipe import Recipe
from dflash_jax.training.start import starting_drafter
from dflash_jax.training.team import Team

_ANSWERING_SHARE = 1 / 3


@dataclasses.dataclass(frozen=True)
class Report:
    """What a run came to.

    Attributes:
        tau: Tokens a round of the drafter's own chain, replayed on the held-out texts.
        old_tau: The same for the drafter that was fine-tuned.
        texts: How many there were to train on.
        held_out: How many were set aside.
        passes: Over those texts.
        steps: Of the optimiser.
        training_seconds: From the first step to the last.
        seconds: In all, but for starting again after a stop.
    """

    tau: float
    old_tau: float | None
    texts: int
    held_out: int
    passes: float
    steps: int
    training_seconds: float
    seconds: float

    def __str__(self) -> str:
        change = "" if self.old_tau is None else f", against {self.old_tau:.2f} before"
        return (
            f"{self.tau:.2f} tokens a round on {self.held_out:,} held-out texts{change}\n"
            f"{self.steps:,} steps, {self.passes:.1f} passes over {self.texts:,} texts, {self.seconds:.0f} s in all"
        )


def train(
    model: Source | Engine,
    out: Source,
    *,
    prompts: Prompts = None,
    captures: Source | None = None,
    eval_prompts: Prompts = None,
    init: Source | DFlash | None = None,
    raw: bool = False,
    template_options: Mapping[str, Any] | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> Report:
    """Trains a drafter into the folder `out`. The same call again resumes it, or reports a run that has finished.

    With neither `prompts` nor `captures`, the model writes its own prompts.

    Args:
        model: A hub id or folder, or an engine, whose target and tokenizer are used.
        out: A new or empty folder, which `drafter=` takes once the run has finished.
        prompts: For the target to answer: a prompts file, or a list of user messages, conversations or id lists.
        captures: A folder of captures to train on instead.
        eval_prompts: Prompts to measure on. By default, some of the training data is set aside.
        init: A drafter to fine-tune.
        raw: Whether texts are continued as they are, without the chat template.
        template_options: For the chat template, such as `{"enable_thinking": False}`.
        dtype: "bfloat16" (the default on a GPU) or "float32". The optimiser's copy of the weights is always float32.
        mesh: Devices that divide each step among them, which changes only its rounding. If they belong to several
            processes, each makes this same call, with an `out` that they share.
        progress: Whether to show bars. By default a terminal or notebook gets them.
        **recipe: Any field of `Recipe`, such as `minutes` or `steps`.
    """
    started, mesh = time.monotonic(), flattened(mesh)
    check_no_other(mesh)
    with Team(mesh) as team, RunFolder(out, team) as folder:
        team.check_same(devices=mesh and mesh.device_ids.tolist())
        plan, progress = Recipe(**recipe), progress if team.leads else False
        asked, evaluated = data.by_place("prompts", prompts), data.by_place("eval_prompts", eval_prompts)
        if captures is not None and (asked or plan.openers or plan.answers):
            raise ValueError("captures are the training data, so prompts, openers and answers cannot go with them")
        if not isinstance(model, str | os.PathLike | Engine):
            raise ValueError(f"model must be a hub id, a folder or an Engine, not a {type(model).__name__}")
        if not isinstance(captures, str | os.PathLike | None):
            raise ValueError(f"captures must be the path of a folder, not a {type(captures).__name__}")
        if checks.flag("raw", raw) and template_options:
            raise ValueError("template_options has no effect with raw")
        if isinstance(model, Engine) and dtype is not None:
            raise ValueError("dtype has no effect on an engine, whose target is already loaded")

        stored = None if captures is None else folder.captures(captures)
        owner = model if isinstance(model, Engine) else Engine.from_pretrained(model, drafter=None, dtype=dtype)
        target = _trainable(owner)
        old = init if isinstance(init, DFlash | None) else load_drafter(init, target)
        taps = plan.taps or (stored.header.taps if stored and not old else None) or None
        drafter = starting_drafter(target, dataclasses.replace(plan, taps=taps), old, owner.tokenizer)
        drafter_config(drafter, plan.layout, owner.name)  # A layout that cannot hold it should not wait for training.
        header, sizes = Header.of(target, owner.name, owner.fingerprint, ()), plan.sizes(target)
        devices.check_divisible(mesh, tokens=sizes.tokens, anchors=sizes.anchors)
        if stored:
            _check_captures(str(captures), stored.header, header, drafter)
        has_final_state = not (stored and stored.header.layers) or target.layer_count - 1 in stored.header.layers
        objective = plan.objective(drafter, has_final_state=has_final_state)

        with _answering_engine(owner, sizes.tokens) as engine:
            answerer = Answerer(engine, plan, raw, template_options or {}, team)
            ids, eval_ids = answerer.encode(asked), answerer.encode(evaluated)
            questions = data.Questions.plan(answerer, None if stored else ids, eval_ids, sizes)
            of_data: dict[str, Any] = {"model": owner.fingerprint, "captures": bool(stored), "raw": raw}
            of_data |= {"prompts": data.digest(ids), "eval_prompts": data.digest(eval_ids)}
            of_data |= {"template_options": template_options or None, "held_out": sizes.held_out}
            of_data |= {name: getattr(plan, name) for name in ("seed", "temperature", "max_new_tokens", "openers")}
            others = {"dtype": target.embedding.dtype.name, "init": old and _digest(old), "checkpoint_seconds": None}
            folder.claim(of_data, dataclasses.asdict(plan) | sizes._asdict() | others)
            if folder.finished:
                return Report(**read_json(folder.path / REPORT))
            layers = stored.header.layers if stored else ()
            target, drafter = devices.replicate((target, drafter), mesh) if mesh else (target, drafter)
            programs = Programs(target, drafter, plan, objective, layers, team, fine_tuning=bool(old))
            records: Sequence[Record] = []
            if not folder.has_data:
                limit = math.inf if plan.answers else (plan.seconds or math.inf) * _ANSWERING_SHARE
                records = questions.ask(folder.path, header, started + limit, progress)

        if not records:
            source = stored or folder.captures(folder.path / data.ANSWERS)
            records = source if source.header.layers else list(source)
        if plan.answers:  # A run that was stopped may have asked for more.
            records = records[: plan.answers]
        texts, held_out = data.split(records, data.stored_answers(folder.path / data.HELD_OUT), sizes)
        # A network's file system may show one process an older folder.
        team.check_same(texts=len(texts), held_out=len(held_out), held_out_tokens=int(held_out.lengths.sum()))
        folder.fix_data(stored.shards if stored else map(Shard, shard_paths(folder.path / data.ANSWERS)))

        programs.wait()
        with held_interrupt() as interrupted:  # Else one process could leave the others waiting in a collective.
            loop = Loop(programs, plan, texts, held_out, interrupted)
            drafter, position = loop.run(drafter, folder.path, started, progress)
            closing, tau = time.monotonic(), programs.tau(drafter, held_out)
        if team.leads:
            for name in FILES:  # Of this run, if it was stopped while writing them.
                (folder.path / name).unlink(missing_ok=True)
            save_drafter(devices.own_copy(drafter), folder.path, layout=plan.layout, target_name=owner.name)
        counts = len(texts), len(held_out), position.read / len(texts), position.step
        seconds = position.seconds_before + position.seconds + team.leaders(time.monotonic() - closing)
        report = Report(tau, position.old_tau, *counts, position.seconds, seconds)
        if team.leads:
            files.write_json(folder.path / REPORT, dataclasses.asdict(report))
        return report


def _trainable(engine: Engine) -> Llama:
    if not isinstance(target := engine.target, Llama):
        raise ValueError(f"train needs a Llama, Qwen2 or Qwen3 target, not {type(target).__name__}")
    if not isinstance(target.head, jax.Array):
        raise ValueError("train needs a target that is neither quantized nor packed")
    return target


def _answering_engine(owner: Engine, tokens: int) -> Engine:
    """One of its own, so that closing it gives the KV pool's memory to training."""
    files: dict[str, Any] = {"tokenizer": owner.tokenizer, "generation_config": owner.generation_config}
    return Engine(owner.target, NGram(), max_context=min(tokens, owner.target.max_context), **files)


def _check_captures(place: str, found: Header, own: Header, drafter: DFlash) -> None:
    """Captures with no taps are texts alone, and suit any drafter."""
    wanted = dataclasses.replace(own, taps=drafter.taps if found.taps else (), final_layer=found.final_layer)
    if difference := found.difference(wanted):
        raise ValueError(f"{place} holds captures {difference}")


def _digest(drafter: DFlash) -> str:
    """Of its options and the first row of each tensor."""
    rows = (np.asarray(tensor[0]).astype(np.float32).tobytes() for tensor in drafter_tensors(drafter).values())
    options = json.dumps(drafter_options(drafter), sort_keys=True).encode()
    return hashlib.sha256(b"".join([options, *rows])).hexdigest()[:16]
