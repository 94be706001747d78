"""States go through Orbax as they are."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as orbax

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.compression import CompressedState
from dflash_jax.decoding import Caches, DecodeState
from dflash_jax.drafters import NGram, load_drafter, load_mtp
from dflash_jax.models import Shortlist, load_target
from tests import tiny, tiny_v4

PROMPTS, NEGATIVES = [[1, 2, 3], [5, 4]], [None, [7]]
# They have no seeds, so only the checkpoint can bring their draws to another process.
PARAMS = [
    dj.SamplingParams(max_new_tokens=30, frequency_penalty=0.5, window_penalty=1.5, penalty_window=4),
    dj.SamplingParams(max_new_tokens=20, guidance_scale=2, top_k=9),
]
prefill, step = jax.jit(decoding.prefill, static_argnums=3), jax.jit(decoding.step)


def start(folder):
    target = load_target(folder / "target", dtype="float32")
    models = target, load_drafter(folder / "drafter", target)
    return models, DecodeState.create(*models, PROMPTS, PARAMS, negative_prompts=NEGATIVES)


def finish(models, state):
    counts = []
    while state.sampler.running.any():
        state, verdict = step(*models, state)
        counts.append(verdict.counts.tolist())
    return [state.outputs(), counts]


def test_generation_resumes_in_a_new_process(tmp_path):
    tiny.write(tmp_path / "target", tiny.QWEN3), tiny.write(tmp_path / "drafter", tiny.DRAFTER)
    models, state = start(tmp_path)
    state, _ = prefill(*models, state, 4)
    for _ in range(5):
        state, _ = step(*models, state)
    assert state.sampler.running.all()
    orbax.save(tmp_path / "state", state)
    expected = finish(models, state)
    command = [sys.executable, "-m", __name__, tmp_path]
    resumed = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True)
    assert json.loads(resumed.stdout) == expected
    assert list(map(len, expected[0])) == [30, 20]


@pytest.fixture(scope="module")
def divided(tmp_path_factory):
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu"))
    return load_target(tiny.write(tmp_path_factory.mktemp("divided"), tiny.QWEN3), mesh=mesh)


def test_a_restored_state_is_all_on_its_targets_mesh(divided, states, tmp_path):
    """Orbax commits each array to its devices, and a program refuses arrays that are committed to different ones."""
    orbax.save(tmp_path / "state", states["mesh"])
    restored = orbax.load(tmp_path / "state", states["mesh"])
    assert jax.jit(lambda target, state: state.sampler.lengths + 1, keep_unused=True)(divided, restored) == 4


@pytest.fixture(scope="module")
def states(target, dflash, divided, tmp_path_factory):
    def create(*models, **options):
        return DecodeState.create(*models, PROMPTS[:1], PARAMS[0], **options)

    folder = tiny_v4.write(tmp_path_factory.mktemp("v4"))
    v4, halved = load_target(folder), jax.tree.map(lambda x: x.astype("bfloat16"), target)
    ids = jax.numpy.arange(48)
    return {
        "offloaded": create(target, dflash, caches=Caches.on_host(target, dflash, 2)),
        "bfloat16": create(halved, NGram()).replace(shortlist=Shortlist(halved.head, ids, ids)),
        "mesh": create(divided, NGram()),
        "deepseek": create(v4, load_mtp(folder, v4)),
        "compressed": CompressedState.empty(layers=2, slots=3, dim=8, ratio=4, overlap=True),
    }


@pytest.mark.parametrize("kind", ["offloaded", "bfloat16", "mesh", "deepseek", "compressed"])
def test_every_kind_of_state_comes_back_whole_and_where_it_was(states, kind, tmp_path):
    like, random = states[kind], np.random.default_rng(0)
    state = jax.tree.map(lambda x: jax.device_put(random.integers(9, size=x.shape).astype(x.dtype), x.sharding), like)
    orbax.save(tmp_path / "state", state)
    restored = orbax.load(tmp_path / "state", like)
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    for new, old in zip(jax.tree.leaves(restored), jax.tree.leaves(state), strict=True):
        np.testing.assert_array_equal(new, old, strict=True)
        assert new.sharding == old.sharding


if __name__ == "__main__":
    models, like = start(folder := Path(sys.argv[1]))
    print(json.dumps(finish(models, orbax.load(folder / "state", like))))
