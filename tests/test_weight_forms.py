"""8-bit and packed weights through the engine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.models import llama, load_target, pack_target, quantize_target, shortlist
from pallas_kernels import Int8, Packed
from tests import tiny
from tests.doubles import Table, greedy, one_pass_logits, prefilled, relative_error

pytestmark = pytest.mark.usefixtures("one_shape")

TEXT = jnp.asarray(tiny.TOKENS[None, :64])
PROMPT = tiny.TOKENS[:9].tolist()


def tokens(engine, **options):
    return engine.generate([PROMPT], greedy(24, **options))[0].token_ids


@pytest.fixture
def packable(tmp_path, monkeypatch, implementation):
    monkeypatch.setattr(llama, "_LEAST_PACKED", 0)
    config = tiny.QWEN2 | {"intermediate_size": 64, "vocab_size": 300}
    return load_target(tiny.write(tmp_path, config), dtype="bfloat16", implementation=implementation)


def test_quantizing_moves_the_logits_a_little(target):
    assert 1e-4 < relative_error(one_pass_logits(quantize_target(target), TEXT), one_pass_logits(target, TEXT)) < 0.05


def test_drafts_do_not_change_a_quantized_targets_text(target, dflash):
    engine = dj.Engine(target, dflash.with_eight_bit(target, 0), quantize="int8", tree=9)
    assert isinstance(engine.target.head, Int8)
    assert tokens(engine) == tokens(dj.Engine(engine.target))


def test_an_eight_bit_drafter_drafts_nearly_the_same(target, dflash):
    def logits(drafter):
        state = prefilled(target, drafter, PROMPT, 32)
        return jax.jit(type(drafter).next_block)(drafter, state.caches.drafter, target, state.history())[1]

    assert 1e-4 < relative_error(logits(dflash.with_eight_bit(target, 0)), logits(dflash)) < 0.05
    assert dflash.prepare(target).eight_bit is None, "float32 is the exact mode"


def test_packing_keeps_the_logits(packable):
    packed = pack_target(packable)
    np.testing.assert_array_equal(
        packed.head.unpack(jnp.array([299, 0, 33, 0])), packable.head[np.array([299, 0, 33, 0])]
    )
    assert isinstance(packed.decoder.layers[0].gate_up.weight, Packed)
    expected = np.asarray(one_pass_logits(packable, TEXT))
    assert relative_error(one_pass_logits(packed, TEXT), expected) < 0.02


@pytest.mark.parametrize("implementation", ["xla"])
@pytest.mark.parametrize("form", [{"pack": True}, {"quantize": "int8"}], ids=str)
def test_a_narrowed_head_takes_rows_of_any_form(packable, form, monkeypatch):
    engine, ranges = dj.Engine(packable, **form), [(200, 260)]
    expected = tokens(engine, allowed_ranges=ranges)
    monkeypatch.setattr(shortlist, "_LEAST_SAVING", 0)
    [narrowed] = engine.generate([PROMPT], greedy(24, allowed_ranges=ranges))
    assert narrowed.compile_seconds
    assert narrowed.token_ids == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quantize": "fp8"}, "quantize must be 'int8' or None"),
        ({"quantize": "int8", "pack": True}, "choose one"),
        ({"pack": "yes"}, "pack must be true or false"),
        ({"pack": True}, "pack needs bfloat16"),
    ],
)
def test_a_form_that_cannot_work_is_refused(target, options, cause):
    with pytest.raises(ValueError, match=cause):
        dj.Engine(target, **options)


def test_a_custom_target_cannot_be_quantized():
    with pytest.raises(ValueError, match="not Table"):
        dj.Engine(Table.following([1, 0]), quantize="int8")
