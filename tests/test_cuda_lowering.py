"""Interpret mode accepts kernels that a GPU refuses, so lower them for CUDA too. That needs no GPU."""

import functools
import sys
import types

import jax
import jax.numpy as jnp
import pytest

import dflash_jax as dj
from dflash_jax import decoding, training
from dflash_jax.attention import HostKVCache, PageTable, paged_attention
from dflash_jax.drafters import load_mtp
from dflash_jax.models import load_target
from pallas_kernels import Int8, Packed, linear, linear_parts, project_qkv, span_attention
from tests import tiny_v4


def lower(function, *arguments, card="NVIDIA H100"):
    device = jax.sharding.AbstractDevice(card, None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("card", ["NVIDIA H100", "NVIDIA L4"])
@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize(("new", "dim", "page_size"), [(1, 64, 16), (16, 256, 128), (1024, 128, 128)])
def test_attention(new, dim, page_size, window, card):
    pool = (36, 9000, 8, page_size, dim)
    floats = [(1, new, 32, dim), (1, new, 8, dim), (1, new, 8, dim), pool, pool]
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in floats]
    shapes += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(1, 64), (1,)]]
    kernel = "mosaic_gpu" if (card, new, window) == ("NVIDIA H100", 1024, None) else "xla.gpu.triton"
    assert kernel in lower(functools.partial(paged_attention, window=window), *shapes, card=card)


@pytest.mark.parametrize("new, pages, mosaic", [(2048, 16, False), (2048, 17, True), (4096, 1, True)])
def test_a_short_context_is_spared_mosaic(new, pages, mosaic):
    floats = [(1, new, heads, 64) for heads in (8, 1, 1)] + [(1, 20, 1, 128, 64)] * 2
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in floats]
    assert ("mosaic_gpu" in lower(paged_attention, *shapes, jnp.zeros((1, pages), int), jnp.zeros(1, int))) == mosaic


@pytest.mark.parametrize("new, kernel", [(1, "paged_attention"), (64, "fetch_pages"), (1024, "mosaic_gpu")])
def test_attention_over_host_memory(new, kernel):
    pool = jnp.zeros((1, 16, 2, 128, 128), jnp.bfloat16)
    pool = jax.device_put(pool, pool.sharding.with_memory_kind("pinned_host"))
    cache, table = HostKVCache((pool,), (pool,), block=256), PageTable.consecutive([16]).advance(jnp.array([600]))
    qkv = [jnp.zeros((1, new, heads, 128), jnp.bfloat16) for heads in (32, 2, 2)]
    text = lower(lambda cache: cache.attend_and_write(table, 0, *qkv), cache)
    assert kernel in text and "pinned_host" in text


@pytest.mark.parametrize("card", ["NVIDIA H100", "NVIDIA L4"])
@pytest.mark.parametrize("form", [Int8.of, Packed.of], ids=["int8", "packed"])
def test_products_with_small_weights(form, card):
    def products(x, weight, turn):
        qkv = project_qkv(x, weight, turn, turn, kv_heads=2, implementation="triton")
        return qkv, linear(x, weight, gain=x[0], gated=True), linear_parts(x, weight)

    x, weight = jnp.ones((16, 1500), jnp.bfloat16), jnp.ones((1536, 1500), jnp.bfloat16)
    assert lower(products, x, form(weight), jnp.ones((16, 64)), card=card).count("xla.gpu.triton") >= 3


@pytest.mark.parametrize("dim", [64, 128])
def test_span_attention_and_its_gradients(dim):
    def total(qkv, spans):
        return span_attention(*qkv, spans).sum()

    qkv = [jax.ShapeDtypeStruct((rows, heads, dim), jnp.bfloat16) for rows, heads in [(200, 6), (300, 2), (300, 2)]]
    assert lower(jax.grad(total), qkv, jnp.zeros((2, 2, 200), int)).count("xla.gpu.triton") == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_whole_loop_takes_every_kernel_by_default(target, dflash, dtype):
    models = jax.tree.map(lambda x: x.astype(dtype), (target, dflash))
    state = decoding.DecodeState.create(*models, [[1, 2]], dj.SamplingParams(max_new_tokens=99))
    text = lower(functools.partial(decoding.run, nodes=8), *models, state)
    for kernel in (
        "paged_attention",
        "merge_attention",
        "rotate_qkv",
        "linear",
        "summarise_scores",
        "rescore_edits",
        "draw_tokens",
        "add_and_norm",
        "best_first_tree",
        "write_pages",
    ):
        assert f'name = "{kernel}"' in text


@pytest.mark.parametrize("dtype, card", [("bfloat16", "NVIDIA H100"), ("float32", "NVIDIA L4")])
def test_deepseek_v4_takes_its_kernels(tmp_path, dtype, card):
    target = load_target(tiny_v4.write(tmp_path, tiny_v4.CONFIG | {"max_position_embeddings": 2**15}), dtype=dtype)
    models = target, load_mtp(tmp_path, target, nodes=2)
    state = decoding.DecodeState.create(*models, [[1, 2]], dj.SamplingParams(max_new_tokens=30_000))
    text = lower(decoding.run, *models, state, card=card)
    kernels = ["pool_chunks", "pool_prefixes", "write_rows", "latent_attention", "experts", "sinkhorn"]
    assert all(f'name = "{kernel}"' in text for kernel in [*kernels, "score_entries", "group_tops", "top_indices"])


@pytest.mark.parametrize("family, mix", [("dflash2", (1, 0, 0)), ("dspark", (0.1, 0.2, 1.8))])
def test_a_training_step_takes_its_kernels(target, family, mix):
    target = jax.tree.map(lambda x: x.astype(jnp.bfloat16), target)
    drafter = training.starting_drafter(target, training.Recipe(family=family, layers=1))
    rows, blocks = jnp.zeros(64, int), jnp.zeros(8, int)
    batch = training.Batch(rows, rows, rows, blocks, blocks, jnp.zeros((64, 0, 48), jnp.uint8), jnp.zeros((64, 0)))

    def step(target, drafter, batch):
        lesson = training.prepare(target, batch, drafter.taps, final_state=True)
        state = training.TrainState.create(drafter, lesson, fine_tuning=False)
        return training.train_step(state, target, lesson, 0.1, training.Objective(*mix))

    text = lower(step, target, drafter, batch)
    kernels = ["span_attention", "span_keys_gradient", "token_losses", "add_and_norm_gradient", "rotate_qkv_gradient"]
    assert all(f'name = "{kernel}"' in text for kernel in kernels + ["convolve_gradient"] * (family == "dflash2"))


def test_lowering_a_kernel_searches_for_no_module(monkeypatch):
    def lower_product(size):
        lower(linear, *[jax.ShapeDtypeStruct((rows, size), jnp.bfloat16) for rows in (3, 4096)])

    lower_product(1024)  # The first does import some.
    sought = []
    finder = types.SimpleNamespace(find_spec=lambda name, *_: sought.append(name))
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    lower_product(2048)
    assert not sought
