import dataclasses
import math
import re
import shutil

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.attention import KVCache
from dflash_jax.drafters import load_drafter
from dflash_jax.engine.costs import Costs
from dflash_jax.models import load_target
from dflash_jax.models.decoder import Decoder
from dflash_jax.models.decoder_files import decoder_options, decoder_tensors
from dflash_jax.sharding import AXIS
from tests import tiny, tiny_v4
from tests.doubles import Follower, greedy

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

BIASED = tiny.QWEN3 | {"attention_bias": True, "mlp_bias": True}
PROMPTS = [tiny.TOKENS[:count].tolist() for count in (3, 21, 12)]
PARAMS = [greedy(30), dj.SamplingParams(seed=1, max_new_tokens=25, top_k=20), greedy(9, repetition_penalty=1.3)]
SIZES = {"dtype": "float32", "max_batch": 1, "prefill_chunk": 16, "page_size": 16}


def mesh(count):
    return jax.make_mesh((count,), ("model",))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    configs = {"target": BIASED, "dflash": tiny.DRAFTERS["sliding"] | {"attention_bias": True}}
    configs |= {"dflash2": tiny.DFLASH2, "odd": tiny.QWEN2 | {"vocab_size": 47, "num_attention_heads": 6}}
    return {name: tiny.write(tmp_path_factory.mktemp(name), config) for name, config in configs.items()}


@pytest.fixture(scope="module")
def alone(folders):
    return dj.Engine.from_pretrained(folders["target"], drafter=folders["dflash"], tree=6, **SIZES)


@pytest.mark.parametrize("devices", [2, 4])
def test_a_mesh_gives_the_same_tokens_and_drafts(folders, alone, devices):
    engine = dj.Engine.from_pretrained(
        folders["target"], drafter=folders["dflash"], mesh=mesh(devices), tree=6, **SIZES
    )
    alone.clear_prefix_cache()
    for out, expected in zip(engine.generate(PROMPTS, PARAMS), alone.generate(PROMPTS, PARAMS), strict=True):
        assert (out.token_ids, out.accept_lengths) == (expected.token_ids, expected.accept_lengths)
    assert engine.fingerprint == alone.fingerprint


def test_a_mesh_follows_a_grammar(chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Costs, "worth_halving", lambda *_: True)
    model = tiny.write(
        shutil.copytree(chat_model, tmp_path / "model"), BIASED | {"vocab_size": 272, "eos_token_id": 257}
    )
    params = dj.SamplingParams(seed=0, max_new_tokens=30, regex="[ab]{20}")
    engines = (dj.Engine.from_pretrained(model, tree=4, mesh=each, **SIZES) for each in (None, mesh(2)))
    alone, divided = (engine.generate(["ab"], params)[0].text for engine in engines)
    assert divided == alone and len(alone) == 20


def test_each_device_holds_only_its_part(folders):
    target = load_target(folders["target"], dtype="float32", mesh=mesh(2))
    drafter = load_drafter(folders["dflash"], target)
    leaves = jax.tree.leaves((target, drafter, decoding.Caches.empty(target, drafter, 4)))
    assert all(len(leaf.devices()) == 2 for leaf in leaves)
    assert all(2 * leaf.addressable_shards[0].data.size == leaf.size for leaf in leaves if leaf.size > 200)


@pytest.mark.parametrize("devices", [2, 4])
def test_a_divided_decoder_is_written_as_it_was_read(folders, devices):
    decoder, stored = load_target(folders["target"], dtype="float32", mesh=mesh(devices)).decoder, tiny.weights(BIASED)
    assert decoder_options(decoder.config)["num_key_value_heads"] == 2
    for name, tensor in decoder_tensors(decoder).items():
        np.testing.assert_array_equal(tensor, stored[f"model.{name}"])


def test_a_divided_round_lowers_for_cuda(folders):
    h100 = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    h100s = AbstractMesh((2,), (AXIS,), (jax.sharding.AxisType.Auto,), abstract_device=h100)

    def moved(node):
        if isinstance(node, KVCache):
            return jax.tree.map(moved, node.replace(mesh=h100s))
        if isinstance(node, Decoder):
            return jax.tree.map(moved, node.replace(config=dataclasses.replace(node.config, mesh=h100s)))
        return jax.ShapeDtypeStruct(node.shape, node.dtype, sharding=jax.NamedSharding(h100s, jax.P()))

    target = load_target(folders["target"], dtype="bfloat16", mesh=mesh(2))
    models = target, load_drafter(folders["dflash"], target)
    inputs = *models, decoding.DecodeState.create(*models, PROMPTS[:1], PARAMS[0])
    inputs = jax.tree.map(moved, inputs, is_leaf=lambda node: isinstance(node, KVCache | Decoder))
    with jax.sharding.use_abstract_mesh(h100s):
        text = jax.jit(decoding.step).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert all(name in text for name in ("all_reduce", "xla.gpu.triton", "paged_attention", "write_pages"))


def test_another_drafter_keeps_the_mesh_but_no_tree_that_it_cannot_fill(folders):
    engine = dj.Engine.from_pretrained(folders["target"], mesh=mesh(2), tree=4, **SIZES)
    assert engine.with_drafter(folders["dflash"]).drafter.decoder.config.mesh == engine.mesh
    assert (engine.with_drafter("ngram").tree, engine.with_drafter(None).tree) == (4, "auto")
    with pytest.raises(ValueError, match="cannot take mesh"):
        engine.with_drafter(None, mesh=None)


def test_a_round_under_the_callers_jit_moves_only_rows_and_logits(folders):
    def compiled(mesh):
        target = load_target(folders["target"], dtype="float32", mesh=mesh)
        models = target, load_drafter(folders["dflash2"], target)
        state = decoding.DecodeState.create(*models, PROMPTS[:1], PARAMS[0], outputs=[[1]])
        state = state.replace(table=state.table.advance(3))
        program = jax.jit(decoding.step).lower(*models, state).compile()
        return program.as_text(), program(*models, state)[0].caches

    (text, caches), (_, expected) = compiled(mesh(2)), compiled(None)
    for pool, whole in zip(jax.tree.leaves(caches), jax.tree.leaves(expected), strict=True):
        assert np.any(whole)
        np.testing.assert_allclose(pool, whole, atol=1e-5)
    moved = re.findall(r"\[([\d,]*)\]\S* (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", text)
    assert max(math.prod(map(int, shape.split(","))) for shape, _ in moved) == 8 * 48
    assert [kind for _, kind in moved if kind != "all-reduce"] == ["all-gather"] * 2


def test_a_users_drafter_sees_whole_arrays_and_an_odd_vocabulary_stays_whole(folders):
    def tokens(**options):
        engine = dj.Engine.from_pretrained(folders["odd"], drafter=Follower(3), tree=None, **SIZES | options)
        return engine.generate([[1, 2, 3]], greedy(12))[0].token_ids

    assert tokens(mesh=mesh(2)) == tokens()


def test_what_a_mesh_cannot_do_is_refused(folders, alone, tmp_path):
    def load(model=folders["target"], **options):
        return dj.Engine.from_pretrained(model, **SIZES | {"mesh": mesh(2)} | options)

    refusals = {
        "3 devices cannot divide 4 heads.*can have 1, 2, 4": {"mesh": mesh(3)},
        "all of its devices on one axis": {"mesh": jax.make_mesh((2, 2), ("data", "model"))},
        "must be a jax.sharding.Mesh": {"mesh": 2},
        "cannot be quantized": {"quantize": "int8"},
        "offload is not supported with a mesh": {"offload": True},
        "not on the target's mesh": {"drafter": alone.drafter},
        "not supported for DeepSeek-V4": {"model": tiny_v4.write(tmp_path)},
    }
    for message, options in refusals.items():
        with pytest.raises(ValueError, match=message):
            load(**options)
    with jax.set_mesh(mesh(2)):
        with pytest.raises(ValueError, match="clashes"):
            load()
        with jax.set_mesh(None):
            assert load().mesh.size == 2
