import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from dflash_jax.attention import PageTable
from dflash_jax.models import load_target
from dflash_jax.models.checkpoint import Checkpoint
from dflash_jax.models.rope import Rope
from tests import tiny
from tests.doubles import relative_error


@jax.jit
def run_chunk(target, cache, table, tokens):
    counts = jnp.array([tokens.shape[1]])
    pending = target.forward(cache, table, tokens, counts)
    return target.commit(cache, table, pending, counts), table.advance(counts), target.logits(pending.hidden)[0]


def chunked_logits(target):
    cache, table, parts = target.empty_cache(8, 8), PageTable.consecutive([8]), []
    for tokens in tiny.TOKENS.reshape(-1, 1, 16):
        cache, table, logits = run_chunk(target, cache, table, tokens)
        parts.append(logits)
    return np.concatenate(parts)


def same_weights(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


# The kernels are given RoPE's sines and cosines, so one kind of scaling is enough for them.
@pytest.mark.parametrize(
    ("name", "implementation"),
    [(name, "xla") for name in tiny.TARGETS]
    + [(name, "triton") for name in ("llama", "llama-biases", "qwen2-sliding", "qwen3-yarn")],
)
def test_logits_match_transformers(tmp_path, golden, name, implementation):
    target = load_target(tiny.write(tmp_path, tiny.TARGETS[name]), dtype="float32", implementation=implementation)
    np.testing.assert_allclose(chunked_logits(target), golden[f"target/{name}"], atol=5e-5)


def test_bfloat16_logits_are_close(tmp_path, golden, implementation):
    target = load_target(tiny.write(tmp_path, tiny.QWEN3), dtype="bfloat16", implementation=implementation)
    assert relative_error(chunked_logits(target), golden["target/qwen3"]) < 0.04


def test_a_bfloat16_model_adds_up_changes_too_small_for_bfloat16(tmp_path, implementation):
    config = tiny.LLAMA | {"num_hidden_layers": 3, "mlp_bias": True}
    tensors = {name: np.zeros(shape, "f") for name, shape in tiny.shapes(config).items()}
    tensors["model.embed_tokens.weight"] += 256  # The next bfloat16 is 258.
    for layer in range(3):
        tensors[f"model.layers.{layer}.mlp.down_proj.bias"] += 0.75
    target = load_target(tiny.write(tmp_path, config, tensors), dtype="bfloat16", implementation=implementation)
    one = jnp.ones(1, int)
    pending = jax.jit(type(target).forward)(
        target, target.empty_cache(1, 8), PageTable.consecutive([1]), one[None], one
    )
    np.testing.assert_array_equal(pending.hidden, jnp.full((1, 1, 48), 258, jnp.bfloat16), strict=True)


def test_taps_are_layer_outputs_before_any_norm(tmp_path):
    config = tiny.LLAMA | {"num_hidden_layers": 3, "mlp_bias": True}
    tensors = {name: np.zeros(shape, "f") for name, shape in tiny.shapes(config).items()}
    for layer in range(3):
        tensors[f"model.layers.{layer}.mlp.down_proj.bias"] += layer + 1
    target, one = load_target(tiny.write(tmp_path, config, tensors)), jnp.ones(1, int)
    forward = jax.jit(type(target).forward, static_argnames="taps")
    pending = forward(target, target.empty_cache(1, 8), PageTable.consecutive([1]), one[None], one, taps=(0, 2))
    assert pending.taps.ravel().tolist() == [1] * 48 + [6] * 48


def test_rope_theta_is_read_from_either_place(tmp_path, target):
    config = {key: value for key, value in tiny.QWEN3.items() if key != "rope_theta"}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6}
    assert load_target(tiny.write(tmp_path, config)).decoder.config == target.decoder.config


def test_rope_scaling_adds_to_rope_parameters():
    config = tiny.TARGETS["qwen2-yarn"]
    saved_by_transformers_5 = config | {
        "rope_theta": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100},
    }
    assert Rope.from_config(saved_by_transformers_5, 16) == Rope.from_config(config, 16)


def test_sharded_bfloat16_files(tmp_path, target):
    tensors = {name: x.astype(jnp.bfloat16) for name, x in tiny.weights(tiny.QWEN3).items()}
    shard_of = {name: f"model-0000{index % 3 + 1}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: x for name, x in tensors.items() if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (tmp_path / "config.json").write_text(json.dumps(tiny.QWEN3), encoding="utf-8-sig")
    assert same_weights(load_target(tmp_path, dtype="bfloat16"), jax.tree.map(lambda x: x.astype("bfloat16"), target))

    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model-00002-of-00003"):
        load_target(tmp_path)


def test_a_tied_head_that_is_stored_twice_is_held_once(tmp_path):
    tensors = tiny.weights(tiny.QWEN2)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    target = load_target(tiny.write(tmp_path, tiny.QWEN2, tensors))
    assert target.head is target.embedding


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["DFlashDraftModel"]}, "DFlashDraftModel"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "llama3"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"hidden_size": None}, "hidden_size"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"num_hidden_layers": 1}, "unknown tensors, such as model.layers.1"),
        ({"intermediate_size": 64}, r"gate_proj.weight .* has shape \[80, 48\]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        load_target(tiny.write(tmp_path, tiny.QWEN2 | change, tiny.weights(tiny.QWEN2)))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("keep", [0, 0.9, None])
def test_a_missing_or_cut_file_is_named(tmp_path, name, keep):
    path = tiny.write(tmp_path, tiny.LLAMA) / name
    if keep is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises((ValueError, FileNotFoundError), match=name):
        load_target(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    tensors = tiny.weights(tiny.LLAMA) | {"model.norm.weight": np.ones(48, np.int8)}
    with pytest.raises(ValueError, match=r"model\.norm\.weight .* I8"):
        load_target(tiny.write(tmp_path, tiny.LLAMA, tensors))


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    config = tiny.QWEN3 | {"tie_word_embeddings": True}
    weights = tiny.weights(config)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    target = load_target(tiny.write(tmp_path, config, weights), dtype="float32")
    assert target.head is target.embedding
    np.testing.assert_array_equal(target.head, weights["lm_head.weight"])


def test_a_null_stop_token_leaves_the_configs(tmp_path):
    tiny.write(tmp_path, tiny.QWEN3 | {"eos_token_id": 7})
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": null}')
    assert Checkpoint(tmp_path).generation_config() == {"eos_token_id": 7}
