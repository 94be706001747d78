import dataclasses
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import dflash_jax as dj
from dflash_jax import cli, decoding
from dflash_jax.capture import Captures, Header, Record, ShardWriter, dequantize, quantize, summarise, writer
from dflash_jax.engine import costs, recorder, scheduler
from dflash_jax.models import fingerprint, load_target, pack_target
from dflash_jax.training.lessons import read
from tests import tiny
from tests.doubles import greedy

PROMPTS = [tiny.TOKENS[20 : 20 + length].tolist() for length in (3, 9, 17)]
HEADER = Header("a/b", "0123", 64, 48, (0, 1))


@pytest.fixture(scope="module")
def engine(target, dflash):
    return dj.Engine(target, dflash, name="tiny", tree=16, prefill_chunk=8, page_size=4)


@jax.jit(static_argnums=2)
def teacher_forced(target, tokens, layers):
    return read(target, tokens, jnp.arange(len(tokens)), layers).reshape(len(tokens), len(layers), -1)


def assert_captured(target, folder, prompts, outs, cap=None):
    captures = Captures(folder)
    texts = sorted(([*prompt, *out.token_ids][:cap], len(prompt)) for prompt, out in zip(prompts, outs, strict=True))
    assert sorted((record.tokens.tolist(), record.prompt_length) for record in captures) == texts
    for record in captures:
        expected = teacher_forced(target, np.resize(record.tokens, 64), captures.header.layers)[record.positions]
        # e4m3 has three bits after the point, and a least step of 2**-9.
        limit = np.abs(expected) / 16 + record.scales[..., None] * 2**-10 + 1e-4
        assert (np.abs(record.states - expected) <= limit).all()


def write(folder, count, rows=20, header=HEADER):
    shards = ShardWriter(folder, header)
    for key in range(count):
        bits, scales = np.full((rows, 2, 64), key % 100, np.uint8), np.ones((rows, 2), np.float32)
        shards.add(key, Record(np.arange(rows + 1, dtype=np.int32) % 48, 2, bits, scales))
    shards.close()
    return shards.failures


def test_rows_of_any_size_round_trip_and_an_infinite_one_is_refused():
    noise = np.random.default_rng(0).uniform(0.5, 1, 64).astype("f")
    rows = np.stack([noise * 0, noise * 1e-6, noise * 1e8, np.r_[noise[1:], np.inf]])
    bits, scales = map(np.asarray, quantize(jnp.asarray(rows, "f")))
    np.testing.assert_allclose(dequantize(bits[:3], scales[:3]), rows[:3], rtol=1 / 16)
    with pytest.raises(ValueError, match="position 1, layer 1, is NaN or infinite"):
        Record(np.zeros(3, np.int32), 1, bits.reshape(2, 2, 64), scales.reshape(2, 2)).check(HEADER)


def test_a_record_is_refused_for_just_the_bytes_that_are_nan():
    def refused(byte):
        bits = np.full((1, 2, 64), 0x80, np.uint8)
        bits[0, 1, 5] = byte
        try:
            Record(np.zeros(2, np.int32), 1, bits, np.ones((1, 2), "f")).check(HEADER)
        except ValueError:
            return True
        return False

    every = np.arange(256, dtype=np.uint8)
    assert [refused(byte) for byte in every] == np.isnan(dequantize(every, np.ones((), "f"))).tolist()


def test_two_calls_match_a_teacher_forced_pass_and_leave_the_text_alone(engine, target, tmp_path):
    params = dj.SamplingParams(seed=0, max_new_tokens=30, stop_token_ids=[7])
    calls = [PROMPTS, [prompt[::-1] for prompt in PROMPTS]]
    plain = [out for prompts in calls for out in engine.generate(prompts, params)]
    outs = [out for prompts in calls for out in engine.generate(prompts, params, capture=tmp_path)]
    assert [out.token_ids for out in outs] == [out.token_ids for out in plain]
    assert max(length for out in outs for length in out.accept_lengths) > 1
    assert [(out.cached_tokens, out.capture_error) for out in outs] == [(0, None)] * 6
    assert engine.generate(PROMPTS, params)[2].cached_tokens == 16
    assert_captured(target, tmp_path, calls[0] + calls[1], outs)
    header = Captures(tmp_path).header
    assert (header.target, header.fingerprint, header.layers) == ("tiny", fingerprint(target), (0, 1))


@pytest.mark.parametrize(("drafts", "offload"), [(True, False), (False, True)])
def test_records_stay_whole_through_bursts_preemption_and_guidance(
    target, dflash, tmp_path, monkeypatch, drafts, offload
):
    for module in (scheduler, costs):
        monkeypatch.setattr(module, "on_gpu", lambda: True)
    sizes = {"page_size": 4, "prefill_chunk": 8, "max_batch": 4, "kv_tokens": 40 if offload else 64, "offload": offload}
    engine = dj.Engine(target, dflash if drafts else None, tree=4 if drafts else 1, **sizes)
    params = [dj.SamplingParams(seed=n, max_new_tokens=26, guidance_scale=1 + (n == 0 and drafts)) for n in range(6)]
    capture, negatives = dj.Capture(tmp_path, taps=[-1, 1], final_state=True), [[5] if drafts else None] + [None] * 5
    outs = engine.generate(PROMPTS * 2, params, negative_prompts=negatives, capture=capture)
    assert engine.stats().preemptions > 0
    assert Captures(tmp_path).header.layers == (-1, 1, 2)
    assert_captured(target, tmp_path, PROMPTS * 2, outs)


def test_calls_with_other_taps_share_a_batch(engine, target, tmp_path):
    inner, bystanders = [], [engine.submit(prompt, greedy(40)) for prompt in PROMPTS[1:]]

    def once(index, token):
        if not inner:
            inner.extend(engine.generate(PROMPTS[:1], greedy(9), capture=dj.Capture(tmp_path / "inner", taps=[2])))

    outer = engine.generate(PROMPTS[1:2], greedy(30), capture=tmp_path / "outer", on_token=once)
    while engine.busy:
        engine.step()
    assert [len(bystander.output) for bystander in bystanders] == [40, 40]
    assert_captured(target, tmp_path / "inner", PROMPTS[:1], inner)
    assert_captured(target, tmp_path / "outer", PROMPTS[1:2], outer)


def test_the_cap_cuts_a_record_and_a_longer_prompt_is_reported(engine, target, tmp_path, caplog):
    outs = engine.generate(PROMPTS, greedy(12), capture=dj.Capture(tmp_path, max_tokens=17))
    assert_captured(target, tmp_path, PROMPTS[:2], outs[:2], cap=17)
    assert "cap of 17" in outs[2].capture_error
    assert "1 of 3 requests were not captured" in caplog.text


def test_an_interrupted_call_keeps_what_it_had(engine, target, tmp_path):
    def interrupt(index, token):
        if index == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, [greedy(2), greedy(40), greedy(40)], capture=tmp_path, on_token=interrupt)
    assert [out.finish_reason for out in engine.interrupted] == ["length", "cancelled", "cancelled"]
    assert_captured(target, tmp_path, PROMPTS, engine.interrupted)


def test_a_full_disk_loses_no_completion_or_finished_shard(engine, target, tmp_path, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    kept = engine.generate(PROMPTS, greedy(9), capture=tmp_path)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill)
    outs = engine.generate(PROMPTS, greedy(9), capture=tmp_path)
    assert [out.token_ids for out in outs] == [out.token_ids for out in kept]
    assert all("No space left" in out.capture_error for out in outs)
    assert len(list(tmp_path.iterdir())) == 1
    assert_captured(target, tmp_path, PROMPTS, kept)


def test_a_fault_on_the_capture_thread_is_reported(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder._Buffer, "put", lambda *_: [][0])
    for out in engine.generate(PROMPTS, greedy(9), capture=tmp_path):
        assert (len(out.token_ids), "IndexError" in out.capture_error, list(tmp_path.iterdir())) == (9, True, [])


def test_the_budget_counts_what_the_folder_holds(engine, tmp_path):
    capture = dj.Capture(tmp_path, max_gib=9000 / 2**30)
    first, second = (engine.generate(PROMPTS, greedy(9), capture=capture) for _ in range(2))
    assert not any(out.capture_error for out in first)
    assert "budget" in second[2].capture_error
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 9000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fingerprint": "9"}, r"another target: tiny \(9\)"),
        ({"taps": (1, 2)}, r"other taps: \[1, 2\], not \[0, 1\]"),
        ({"final_layer": 1}, "with the final state"),
    ],
)
def test_other_captures_are_refused_before_anything_runs(engine, tmp_path, change, message):
    header = Header("tiny", engine.fingerprint, 48, 48, (0, 1))
    shards = ShardWriter(tmp_path, dataclasses.replace(header, **change))
    shards.add(0, Record(np.zeros(2, np.int32), 1, np.zeros((1, 2, 48), np.uint8), np.ones((1, 2), "f")))
    shards.close()
    with pytest.raises(ValueError, match=message):
        engine.generate(PROMPTS, greedy(9), capture=tmp_path)
    assert not engine.busy


@pytest.mark.parametrize(("capture", "message"), [(True, "a folder or a Capture"), ({"taps": [1, 3]}, "from -1 to 2")])
def test_bad_options_are_named(engine, tmp_path, capture, message):
    with pytest.raises(ValueError, match=message):
        capture = dj.Capture(tmp_path, **capture) if isinstance(capture, dict) else capture
        engine.generate(PROMPTS, greedy(9), capture=capture)


def test_the_fingerprint_follows_the_weights_and_not_their_form(target, tmp_path):
    half = load_target(tiny.write(tmp_path, tiny.QWEN3), dtype="bfloat16")
    assert fingerprint(target) == fingerprint(pack_target(half)) == dj.Engine(half, quantize="int8").fingerprint
    assert fingerprint(target) == "dbf38e702b355dff"  # Stored captures depend on it.
    for name in "mlp.down_proj", "self_attn.v_proj":
        tuned = tiny.weights(tiny.QWEN3)
        tuned[f"model.layers.1.{name}.weight"][0] *= 1.01
        assert fingerprint(load_target(tiny.write(tmp_path, tiny.QWEN3, tuned))) != fingerprint(target)


def test_a_state_with_taps_gives_them_with_each_verdict(target, dflash):
    state = decoding.DecodeState.create(target, dflash, PROMPTS[:1], greedy(9)).replace(taps=(2,))
    state, _ = jax.jit(decoding.prefill, static_argnums=3)(target, dflash, state, 8)
    state, verdict = jax.jit(decoding.step)(target, dflash, state)
    count, expected = verdict.committed.counts[0], teacher_forced(target, state.sampler.tokens[0], (2,))
    np.testing.assert_allclose(verdict.committed.taps[0, :count], expected[3 : 3 + count, 0], atol=1e-4)


def test_no_damage_goes_unnoticed(tmp_path):
    write(tmp_path, 3, rows=2)
    [path] = tmp_path.iterdir()
    sound, before = path.read_bytes(), [record.checksum() for record in Captures(tmp_path)]
    flipped = [sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :] for at in range(len(sound))]
    for damaged in [b"", sound[:-1], sound[:100], *flipped]:
        path.write_bytes(damaged)
        if not (faults := summarise(tmp_path).faults):
            assert [record.checksum() for record in Captures(tmp_path)] == before
        else:
            assert path.name in faults[0]


def test_reading_ten_times_the_captures_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 2**21)

    def peak(count):
        write(tmp_path / str(count), count, rows=4000)
        tracemalloc.start()
        assert sum(1 for _ in Captures(tmp_path / str(count))) == count
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1)  # A process's first read fills caches.
    assert peak(100) < 1.05 * peak(10)


def test_the_commands_capture_summarise_and_name_a_damaged_shard(chat_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "enable_compilation_cache", lambda: None)
    generate = ["generate", "hi", "--model", str(chat_model), "--max-new-tokens", "9", "--capture-final-state"]
    generate += ["--tree", "none"]
    assert cli.main(generate) == 1
    assert "no effect without --capture" in capsys.readouterr().err
    assert cli.main([*generate, "--capture", str(tmp_path), "--capture-max-gib", "0"]) == 1
    assert "lacks 1 of the 1 requests" in capsys.readouterr().err
    assert cli.main([*generate, "--capture", str(tmp_path)]) == 0
    capsys.readouterr()
    (tmp_path / "killed.safetensors.0.partial").touch()
    assert cli.main(["capture", str(tmp_path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [summary[name] for name in ("requests", "output_tokens", "unfinished_files")] == [1, 9, 1]
    (tmp_path / "cut.safetensors").write_bytes(b"short")
    assert cli.main(["capture", str(tmp_path)]) == 1
    printed = capsys.readouterr()
    assert "1 sound" in printed.out
    assert "cut.safetensors is damaged" in printed.err


def test_pt_files_are_imported_and_those_with_gaps_are_named(target, tmp_path, capsys, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(cli, "enable_compilation_cache", lambda: None)
    states = torch.randn(6, 96, generator=torch.Generator().manual_seed(0))
    scale, positions = states.abs().amax(dim=1) / 448, torch.arange(6, dtype=torch.int32)
    bits = (states / scale[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)
    saved = {"positions": positions, "tokens": positions + 9, "hid_e4m3": bits, "scale": scale.half()}
    torch.save(saved, tmp_path / "whole.pt")
    torch.save(saved | {"positions": positions + 1}, tmp_path / "gap.pt")
    (tmp_path / "empty.pt").touch()
    model, out = tiny.write(tmp_path / "model", tiny.QWEN3), tmp_path / "out"
    assert cli.main(["capture", str(out), "--import-pt", str(tmp_path), "--model", str(model), "--taps", "0", "1"]) == 1
    errors = capsys.readouterr().err
    assert ("gap.pt was left out: its positions" in errors, "empty.pt was left out" in errors) == (True, True)
    [record] = captures = Captures(out)
    assert (record.tokens.tolist(), captures.header.fingerprint) == ([9, 10, 11, 12, 13, 14], fingerprint(target))
    np.testing.assert_allclose(record.states.reshape(5, 96), states[:5], rtol=0.07, atol=1e-4)


def test_an_import_finds_the_last_reply_and_can_be_run_again_after_a_stop(chat_model, tmp_path, capsys, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(cli, "enable_compilation_cache", lambda: None)
    engine, out = dj.Engine.from_pretrained(chat_model), tmp_path / "out"
    prompt = list(engine.encode([{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]))
    for name, tokens in {"chat": [*prompt, 5, 6], "one": [5], "raw": [5, 6, 7]}.items():
        bits = torch.zeros(len(tokens), engine.target.embedding.shape[1], dtype=torch.uint8)
        saved = {"positions": torch.arange(len(tokens)), "tokens": torch.tensor(tokens), "hid_e4m3": bits}
        torch.save(saved | {"scale": torch.ones(len(tokens))}, tmp_path / f"{name}.pt")
    (tmp_path / "text.pt").write_text("hello")
    command = ["capture", str(out), "--import-pt", str(tmp_path), "--model", str(chat_model), "--taps", "0"]
    load = torch.load

    def stop_at_the_last(path, **options):
        if path.name == "text.pt":
            raise KeyboardInterrupt
        return load(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", stop_at_the_last)
        assert (cli.main(command), list(out.iterdir())) == (130, [])
    assert cli.main(command) == 1
    errors = capsys.readouterr().err
    assert "one.pt was left out: it has fewer than two" in errors and "text.pt was left out: torch could" in errors
    assert [record.prompt_length for record in Captures(out)] == [len(prompt), 0]
