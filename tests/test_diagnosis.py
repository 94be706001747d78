import dataclasses
import gc

import jax.numpy as jnp
import pytest

import dflash_jax as dj
from dflash_jax.analysis import diagnose
from dflash_jax.analysis.recording import Chunk
from dflash_jax.attention import HostKVCache
from dflash_jax.models import Pending, load_target
from dflash_jax.models.llama import Llama
from tests import tiny
from tests.doubles import Table

PROMPT = tiny.TOKENS[:61].tolist()


def offloading(target):
    return dj.Engine(target, page_size=4, kv_tokens=16, prefill_chunk=8, offload=True, offload_block=8)


@pytest.mark.parametrize(("name", "offloaded"), [("qwen3", True), ("qwen2-sliding", True), ("llama", False)])
def test_a_sound_run_passes_on_every_layer_and_chunk(tmp_path, name, offloaded):
    target = load_target(tiny.write(tmp_path, tiny.TARGETS[name]), dtype="float32")
    found = diagnose(offloading(target) if offloaded else dj.Engine(target, prefill_chunk=8), PROMPT)
    assert (found.passed, found.offloaded, found.first_fault) == (True, offloaded, None)
    assert [each[:2] for each in found.comparisons] == [(i, c) for c in range(8) for i in range(target.layer_count)]
    assert str(found).startswith(f"Passed: {8 * target.layer_count} comparisons")
    assert not dataclasses.replace(found, comparisons=[]).passed
    gc.collect()
    assert not any(type(each) is Chunk for each in gc.get_objects())


def stale_block(attend, cache, table, *qkv, **options):
    """Block 1 is still in the slot when block 0 is wanted."""
    stale = jnp.where(table.lengths[:, None] == 40, table.pages.at[:, :2].set(table.pages[:, 2:4]), table.pages)
    return attend(cache, table.replace(pages=stale), *qkv, **options)


def bad_store(attend, cache, table, layer, queries, keys, values, **options):
    spoilt = jnp.where(table.lengths[0] == 40, values.at[:, 3].set(jnp.nan), values)
    written = attend(cache, table, layer, queries, keys, spoilt, **options)[2]
    return *cache.attend(table, layer, queries, keys, values, **options), written


@pytest.mark.parametrize(("fault", "names"), [(stale_block, ["merged", "dense"]), (bad_store, ["stored"])])
def test_a_planted_fault_is_located(target, monkeypatch, fault, names):
    attend = HostKVCache.attend_and_write

    def planted(cache, table, layer, *qkv, **options):
        return (fault if layer == 1 else lambda call, *a, **k: call(*a, **k))(
            attend, cache, table, layer, *qkv, **options
        )

    monkeypatch.setattr(HostKVCache, "attend_and_write", planted)
    found = diagnose(offloading(target), PROMPT)
    assert (found.passed, found.first_fault[:2], found.faults(found.first_fault)) == (False, (1, 5), names)
    assert "first fault: layer 1, chunk 5" in str(found)


def test_wrong_positions_are_found_though_attention_agrees_with_its_inputs(target, monkeypatch):
    call = type(target.decoder).__call__

    def restarting(decoder, hidden, positions, attend):
        return call(decoder, hidden, positions - positions[:, :1] * (positions[:, :1] >= 24), attend)

    monkeypatch.setattr(type(target.decoder), "__call__", restarting)
    found = diagnose(offloading(target), PROMPT)
    assert (found.first_fault[:2], found.faults(found.first_fault)) == ((0, 3), ["unchunked"])


def test_comparing_nothing_is_a_failure(target):
    class Unhooked(Llama):
        def forward(self, cache, table, tokens, counts, ancestors=None, taps=()):
            return Pending(self.embedding[tokens], self.embedding[tokens][..., :0], None)

        def commit(self, cache, *rest):
            return cache

    with pytest.raises(RuntimeError, match="nothing was compared"):
        diagnose(dj.Engine(Unhooked(target.embedding, target.decoder)), PROMPT)
    with pytest.raises(ValueError, match="reads nothing back"):
        diagnose(offloading(target).with_drafter(None, prefill_chunk=64), PROMPT)
    with pytest.raises(ValueError, match="not Table"):
        diagnose(dj.Engine(Table.following([1, 0])), [0])
    with pytest.raises(ValueError, match="empty"):
        diagnose(dj.Engine(target), [])
