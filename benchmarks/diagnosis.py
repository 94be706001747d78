"""`diagnose` on the 4B shape with 16K tokens in blocks of 1,024: as it is, or with a planted fault."""

import sys

import jax.numpy as jnp
import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.random_models import random_models
from dflash_jax.analysis import diagnose
from dflash_jax.attention import HostKVCache

BLOCK, FAULTY_LAYER, FAULTY_CHUNK = 1024, 7, 5


def plant_fault():
    """Once, one layer finds block 1 still in the slot when it wants block 0."""
    attend, pages = HostKVCache.attend_and_write, BLOCK // w.PAGE_SIZE

    def faulty(cache, table, layer, *qkv, **options):
        now = (layer == FAULTY_LAYER) & (table.lengths[:, None] == FAULTY_CHUNK * BLOCK)
        stale = table.pages.at[:, :pages].set(table.pages[:, pages : 2 * pages])
        return attend(cache, table.replace(pages=jnp.where(now, stale, table.pages)), layer, *qkv, **options)

    HostKVCache.attend_and_write = faulty


def measure(planted):
    if planted:
        plant_fault()
    sizes = {"max_context": 32 * BLOCK, "kv_tokens": 2 * BLOCK, "prefill_chunk": BLOCK, "offload_block": BLOCK}
    engine = dj.Engine(random_models("4B-2507")[0], offload=True, **sizes)
    found = diagnose(engine, np.random.default_rng(42).integers(10_000, size=16 * BLOCK))
    print(found, file=sys.stderr)
    name = "planted fault" if planted else "sound run"
    w.report(f"{name}, comparisons", len(found.comparisons))
    w.report(f"{name}, passed", int(found.passed))
    if found.first_fault:
        w.report(f"{name}, first layer", found.first_fault.layer)
        w.report(f"{name}, first chunk", found.first_fault.chunk)


if __name__ == "__main__":
    w.work(measure)
