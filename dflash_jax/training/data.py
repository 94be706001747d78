"""Gathers a run's texts, from captures or from the target's answers, and sets some aside."""

import dataclasses
import hashlib
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dflash_jax import checks
from dflash_jax.capture import Captures, Header, Record
from dflash_jax.capture.shards import SUFFIX, Shard, shard_paths, write_shard
from dflash_jax.engine.prompts import read_prompts
from dflash_jax.models.checkpoint import Source
from dflash_jax.progress import progress_bar
from dflash_jax.training.answers import Answerer, Question
from dflash_jax.training.batches import Texts
from dflash_jax.training.recipe import Sizes
from pallas_kernels.backend import on_gpu

type Prompts = Source | Sequence[Any] | None

ANSWERS, HELD_OUT = "answers", "held-out"
_HELD_OUT_SHARE = 0.05
_LEAST_ANSWERS = 16


def by_place(name: str, prompts: Prompts) -> dict[str, Any]:
    """A file's prompts, or a list's, keyed by the words that start an error message about each."""
    if prompts is None:
        return {}
    if isinstance(prompts, str | os.PathLike):
        return {f"{prompts}, line {line}: ": each for line, each in read_prompts(Path(prompts)).items()}
    if isinstance(prompts, Mapping) or not hasattr(prompts, "__len__") or not len(prompts):
        raise ValueError(f"{name} must be a file or a list with at least one prompt, not {str(prompts)[:60]!r}")
    return {f"{name}[{index}]: ": prompt for index, prompt in enumerate(prompts)}


def digest(prompts: list[list[int]]) -> str | None:
    return hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16] if prompts else None


def split(records: Sequence[Record], held_out: Sequence[Record], sizes: Sizes) -> tuple[Texts, Texts]:
    """The texts to train on, and those to measure on. No prompt is in both. With no `held_out`, it chooses some."""
    texts = Texts.of(records, sizes.tokens, [record.tokens[: record.prompt_length] for record in held_out])
    if held_out:
        with checks.about("the answers to the held-out or eval_prompts: "):
            held = Texts.of(held_out, sizes.tokens)
    else:
        _, firsts = np.unique(texts.prompts, return_index=True)
        held = texts.only(firsts[: _held_out_count(len(firsts), sizes)])
    if not (texts := texts.only(~np.isin(texts.prompts, held.prompts))):
        raise ValueError("every prompt is held out, which leaves nothing to train on; give more, and different ones")
    return texts, held


def _held_out_count(prompts: int, sizes: Sizes) -> int:
    return min(sizes.held_out, math.ceil(prompts * _HELD_OUT_SHARE))


@dataclasses.dataclass(frozen=True)
class Questions:
    """What the target is asked. Question n depends only on n, so a run that was stopped can go on asking."""

    answerer: Answerer
    prompts: list[list[int]]  # Without those held out.
    held_out: list[Question]
    count: float

    @classmethod
    def plan(
        cls, answerer: Answerer, prompts: list[list[int]] | None, eval_prompts: list[list[int]], sizes: Sizes
    ) -> "Questions":
        """With `prompts` None, the training texts come from elsewhere."""
        recipe, held = answerer.recipe, list[Any](eval_prompts)
        if prompts is None:
            return cls(answerer, [], [Question(ids, 0, 0) for ids in held], 0)
        if recipe.openers or not prompts:
            answerer.open_turns()
        prompts = [prompts[index] for index in np.random.default_rng(recipe.seed).permutation(len(prompts))]
        if not held:
            distinct = list(dict.fromkeys(map(tuple, prompts)))
            held = list[Any](distinct[: _held_out_count(len(distinct), sizes)]) or [None] * sizes.held_out
        taken = {tuple(ids) for ids in held if ids}
        if not (kept := [ids for ids in prompts if tuple(ids) not in taken]) and prompts:
            raise ValueError(
                "every prompt is held out, which leaves nothing to train on; give more, and different ones"
            )
        # By default each token of output is an anchor about once.
        count = recipe.answers or max(
            (recipe.steps or math.inf) * sizes.anchors / recipe.max_new_tokens, _LEAST_ANSWERS
        )
        if kept and not recipe.openers and recipe.temperature == 0:
            count = min(count, len(kept))
        questions = [Question(ids, _seed(recipe.seed, -1 - index), 0) for index, ids in enumerate(held)]
        return cls(answerer, kept, questions, count if count == math.inf else math.ceil(count))

    def __getitem__(self, index: int) -> Question:
        recipe, prompt = self.answerer.recipe, None
        turn, writes = divmod(index, 2) if recipe.openers else (index, False)
        if self.prompts and not writes:
            prompt = self.prompts[turn % len(self.prompts)]
        return Question(prompt, _seed(recipe.seed, index), recipe.temperature)

    def ask(self, folder: Path, header: Header, deadline: float, progress: bool | None) -> list[Record]:
        """Stores the answers that `folder` lacks, a shard a wave, until `deadline`. Returns all but the held-out."""
        paths = shard_paths(folder / ANSWERS) if (folder / ANSWERS).is_dir() else []
        records, asked = [record for path in paths for record in Shard(path)], int(paths[-1].stem) if paths else 0
        held = [] if stored_answers(folder / HELD_OUT) else self.held_out
        team = self.answerer.team
        team.check_same(answers=asked, unanswered_held_out=len(held))
        wave = min(team.meet(self.answerer.engine.limits.max_batch)) * team.size * (8 if on_gpu() else 2)
        total = None if self.count == math.inf else self.count
        with progress_bar(progress, desc="answering", total=total, initial=asked, unit="answer", leave=False) as bar:
            while held or (asked < self.count and not (records and team.leaders(time.monotonic() > deadline))):
                # Waves are alike in size, and the held-out join the first, for another batch size would compile.
                left = min(self.count - asked, 2 * wave)
                size = int(min(left if left <= wave else left // 2, wave))
                answers = self.answerer.answer([*held, *(self[index] for index in range(asked, asked + size))])
                if held:
                    self._store(folder / HELD_OUT / "greedy", header, answers[: len(held)])
                if size:
                    records += self._store(folder / ANSWERS / f"{asked + size:010}", header, answers[len(held) :])
                held, asked = [], asked + size
                bar.update(size)
        team.meet()  # The others read the leader's last shard next.
        return records

    def _store(self, path: Path, header: Header, answers: list[Record | None]) -> list[Record]:
        if not (records := [answer for answer in answers if answer]):
            raise RuntimeError(f"the target wrote no usable prompt in {len(answers)} tries; give prompts or openers")
        if self.answerer.team.leads:
            path.parent.mkdir(exist_ok=True)
            write_shard(path.with_suffix(SUFFIX), header, records)
        return records


def stored_answers(folder: Path) -> Sequence[Record]:
    return list(Captures(folder)) if folder.is_dir() and shard_paths(folder) else []


def _seed(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:7])
