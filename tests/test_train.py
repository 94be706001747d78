"""`train` and its command, from the outside."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zlib

import jax
import numpy as np
import pytest
import safetensors.numpy

import dflash_jax as dj
from dflash_jax import training
from dflash_jax.capture import Captures, Record
from dflash_jax.capture.shards import write_shard
from dflash_jax.cli import main
from dflash_jax.drafters import load_drafter
from dflash_jax.models import load_target
from dflash_jax.training import programs
from dflash_jax.training.checkpoints import named
from dflash_jax.training.metrics import Metrics
from dflash_jax.training.recipe import Sizes
from tests import tiny

pytestmark = pytest.mark.usefixtures("one_shape")

SMALL = {"layers": 1, "block_size": 4, "tokens": 128, "anchors": 32, "max_new_tokens": 24, "learning_rate": 0.01}
PROMPTS = np.random.RandomState(0).randint(48, size=(70, 3)).tolist()
DATA = {"prompts": PROMPTS[:60], "eval_prompts": PROMPTS[60:], "temperature": 0, "dtype": "float32"}
GREEDY = dj.SamplingParams(temperature=0, max_new_tokens=24)


@pytest.fixture(scope="module", autouse=True)
def few_programs():
    """Compiling engines would take most of the time, so runs share theirs."""
    engines, make = {}, training.run._answering_engine

    def shared(owner, tokens):
        if (key := (owner.fingerprint, tokens)) not in engines:
            engines[key] = make(owner, tokens)
        return contextlib.nullcontext(engines[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training.run, "_answering_engine", shared)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("model"), tiny.QWEN3)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    out = tmp_path_factory.mktemp("run")
    return out, dj.train(model, out, steps=60, **DATA, **SMALL)


@pytest.fixture(scope="module")
def captures(tmp_path_factory, model, finished):
    """Of a domain that the finished drafter has not seen: text from a few of the tokens."""
    folder, engine = tmp_path_factory.mktemp("captures"), dj.Engine.from_pretrained(model, drafter=finished[0])
    params = dj.SamplingParams(temperature=0, max_new_tokens=24, allowed_ranges=[(0, 12)])
    # With few texts, a drafter learns them by heart, and its gain on others is down to luck.
    engine.generate(np.random.RandomState(0).randint(48, size=(400, 3)).tolist(), params, capture=folder)
    return folder


def served_tau(model, drafter, prompts):
    """In float32, for in bfloat16 the served text may part from the replayed one."""
    outs = dj.Engine.from_pretrained(model, drafter=drafter, tree=None, dtype="float32").generate(prompts, GREEDY)
    return np.mean([length for out in outs for length in out.accept_lengths])


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_learns_and_its_tau_is_the_served_one(model, finished):
    out, report = finished
    assert (report.steps, report.texts, report.held_out, report.old_tau) == (60, 60, 10, None)
    assert report.tau > 1.25
    assert served_tau(model, out, PROMPTS[60:]) == pytest.approx(report.tau, rel=0.02)
    rows = metrics(out)
    assert [row["step"] for row in rows if "loss" in row] == list(range(1, 61))
    assert [row["step"] for row in rows if "tau" in row] == [15, 30, 45]


@pytest.mark.parametrize("family, layout", [("dflash2", "z-lab"), ("dspark", "speculators")])
def test_the_other_families_learn_from_an_earlier_runs_answers(model, finished, tmp_path, family, layout):
    options = {"family": family, "layout": layout, "rank": 8, "eval_prompts": PROMPTS[60:], **SMALL}
    report = dj.train(model, tmp_path, captures=finished[0] / "answers", steps=60, dtype="float32", **options)
    assert report.tau > 1.25
    assert served_tau(model, tmp_path, PROMPTS[60:]) == pytest.approx(report.tau, rel=0.02)
    assert load_drafter(tmp_path, load_target(model)).config.family == family


def test_fine_tuning_on_captures_raises_tau_on_their_domain(model, finished, captures, tmp_path):
    engine = dj.Engine.from_pretrained(model)
    report = dj.train(engine, tmp_path, captures=captures, init=finished[0], steps=60, held_out=8, **SMALL)
    assert (report.texts, report.held_out) == (392, 8)
    assert report.tau > 1.2 * report.old_tau and "before" in str(report)
    assert engine.generate(PROMPTS[:1], GREEDY)[0].token_ids  # It is still the caller's.


def test_the_reported_time_includes_the_wait_for_the_last_step(model, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(Metrics, "settle", lambda metrics, settle=Metrics.settle: time.sleep(1) or settle(metrics))
    report = dj.train(model, tmp_path, captures=finished[0] / "answers", steps=1, dtype="float32", **SMALL)
    assert 1 <= report.training_seconds < report.seconds


def test_its_programs_compile_in_the_background_and_only_there(model, finished, tmp_path, caplog):
    with caplog.at_level("DEBUG", "jax._src.dispatch"):
        dj.train(model, tmp_path, captures=finished[0] / "answers", steps=4, **SMALL | {"tokens": 96})
    compiled = [each for each in caplog.records if "Finished XLA compilation" in each.message]
    for name in ("prepare", "create", "train_step", "accept_lengths"):
        assert [each.threadName[:7] for each in compiled if name in each.message] == ["compile"], name


KILLED = """
import json, os, signal, sys
import dflash_jax as dj
from dflash_jax.engine.plan import Plan
from dflash_jax.training.checkpoints import Checkpoints

Plan._node_counts, save = lambda *_: [1], Checkpoints.save

def die_at_step_4(self, state, position):
    if position.step == 4:
        self.wait()
        os.kill(os.getpid(), signal.SIGKILL)
    save(self, state, position)

Checkpoints.save = die_at_step_4
dj.train(**json.loads(sys.argv[1]))
"""


def test_a_killed_run_resumes_to_the_same_weights(model, tmp_path):
    if jax.default_backend() != "cpu":
        pytest.skip("a GPU's sums do not repeat between processes")
    options = {"model": str(model), "prompts": PROMPTS[:9], "steps": 7, "checkpoint_seconds": 0, **SMALL}
    broken, whole = tmp_path / "broken", tmp_path / "whole"
    command = [sys.executable, "-c", KILLED, json.dumps(options | {"out": str(broken)})]
    alike = os.environ | {"JAX_NUM_CPU_DEVICES": str(jax.device_count())}  # So that it finds our compiled programs.
    assert subprocess.run(command, env=alike).returncode == -signal.SIGKILL
    assert not (broken / "config.json").exists() and metrics(broken)[-1]["step"] == 4
    half_written = shutil.copytree(broken / "checkpoints" / "3", broken / "checkpoints" / "4.orbax-checkpoint-tmp")
    shutil.rmtree(next(path for path in half_written.iterdir() if path.is_dir()))

    assert dj.train(out=broken, **options).tau == dj.train(out=whole, **options).tau
    from orbax.checkpoint import v1 as orbax

    jax.tree.map(np.testing.assert_array_equal, *(orbax.load(out / "checkpoints" / "7") for out in (broken, whole)))
    assert (broken / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert [row | {"seconds": 0} for row in metrics(broken)] == [row | {"seconds": 0} for row in metrics(whole)]
    assert [path.name for path in (broken / "checkpoints").iterdir() if path.name != "metadata"] == ["7"]


def test_ctrl_c_saves_its_step_and_the_run_resumes_on_the_same_captures(model, finished, tmp_path, monkeypatch, caplog):
    texts, out = shutil.copytree(finished[0] / "answers", tmp_path / "texts"), tmp_path / "out"
    options, add = {"captures": texts, "steps": 7, **SMALL}, Metrics.add
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.

    def interrupt(self, flight, share):
        if flight.row["step"] == 3:
            signal.raise_signal(signal.SIGINT)
        add(self, flight, share)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="step 3, which is saved"):
        patch.setattr(Metrics, "add", interrupt)
        dj.train(model, out, **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and (out / "checkpoints" / "3").is_dir()

    shutil.copy(finished[0] / "model.safetensors", out)
    with pytest.raises(FileExistsError, match="its unfinished run would replace"):
        dj.train(model, out, **options)
    (out / "model.safetensors").unlink()

    first = (own := Captures(texts)).shards[0].path
    first.rename(tmp_path / "first")
    write_shard(first, own.header, Captures(finished[0] / "held-out")[:])
    with pytest.raises(ValueError, match=f"{first.name} is missing or has changed"):
        dj.train(model, out, **options)
    first.rename(texts / "later.safetensors")
    (tmp_path / "first").rename(first)
    assert dj.train(model, out, **options).texts == len(own) - 3
    assert "1 shards came to" in caplog.text
    assert [row["step"] for row in metrics(out) if "loss" in row] == [1, 2, 3, 4, 5, 6, 7]


def test_a_path_that_orbax_would_take_for_a_pattern_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="square brackets"):
        dj.train("no model", tmp_path / "taps=[0, 1]" / "run")
    assert not any(tmp_path.iterdir())


def test_drafters_that_share_their_first_projection_are_told_apart(dflash):
    longer = dflash.replace(config=dataclasses.replace(dflash.config, block_size=9))
    others = dflash, longer, dflash.replace(context_gain=dflash.context_gain + 1)
    assert len({training.run._digest(each) for each in others}) == 3


def test_prepare_takes_captured_layers_by_number(target, captures):
    records = Captures(captures)[:1]
    batch, (_, second) = next(training.Texts.of(records, 8).in_order(1)), records[0].layers
    np.testing.assert_allclose(training.prepare(target, batch, (second,)).taps, records[0].states[:8, 1], rtol=1e-6)
    with pytest.raises(ValueError, match=r"this needs those of \[-1\]"):
        training.prepare(target, batch, (-1,))


def test_texts_with_no_prompt_length_are_told_apart_and_keep_clear_of_eval_prompts(caplog):
    def record(tokens, prompt_length=0):
        bits = np.zeros((len(tokens) - 1, 0, 8), np.uint8)
        return Record(np.array(tokens, np.int32), prompt_length, bits, np.zeros(bits.shape[:2], np.float32))

    records, sizes = [record([7] * 300 + [index, 1, 2]) for index in range(20)], Sizes(512, 8, 128)
    assert [len(part) for part in training.data.split(records, [], sizes)] == [19, 1]
    texts, _ = training.data.split([*records, record([1] * 600, 512)], [record([7] * 300 + [4, 5, 6], 301)], sizes)
    assert texts.indices.tolist() == [index for index in range(20) if index != 4]
    assert "1 of 21 texts are left out" in caplog.text


def test_a_run_stopped_while_answering_keeps_its_answers(model, tmp_path, monkeypatch):
    options, answer = {"prompts": PROMPTS[:9], "answers": 40, "steps": 1, **SMALL}, training.answers.Answerer.answer
    asked = []

    def twice(self, questions):
        asked.append(len(questions))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return answer(self, questions)

    monkeypatch.setattr(training.answers.Answerer, "answer", twice)
    monkeypatch.setattr(training.data, "on_gpu", lambda: False)
    engine = dj.Engine.from_pretrained(model)
    with pytest.raises(KeyboardInterrupt):
        dj.train(engine, tmp_path / "broken", **options)
    fewer = shutil.copytree(tmp_path / "broken", tmp_path / "fewer")
    assert dj.train(engine, fewer, **options | {"answers": 3}).texts == 3
    dj.train(engine, tmp_path / "broken", **options)
    assert sum(asked) - asked[1] == 40 + 1
    dj.train(engine, tmp_path / "whole", **options)
    broken, whole = (
        [each.tokens.tolist() for each in Captures(tmp_path / name / "answers")] for name in ("broken", "whole")
    )
    assert broken == whole and len({tuple(each) for each in whole}) == 40


def test_a_finished_run_is_reported_and_never_overwritten(model, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "copy")
    before = contents(out)
    assert dj.train(model, out, steps=60, checkpoint_seconds=5, **DATA, **SMALL) == finished[1]
    with pytest.raises(ValueError, match=r"holds a run with steps=60, not 61.*answers reuses"):
        dj.train(model, out, steps=61, **DATA, **SMALL)
    with pytest.raises(ValueError, match="holds a run with prompts="):
        dj.train(model, out, steps=60, **DATA | {"prompts": PROMPTS[:59]}, **SMALL)
    with pytest.raises(FileExistsError, match=r"holds config\.json and no run"):
        dj.train(model, model, steps=1)
    assert contents(out) == before
    (weights := out / "model.safetensors").unlink()
    assert dj.train(model, out, steps=60, **DATA, **SMALL).tau == finished[1].tau  # From its last checkpoint.
    assert weights.read_bytes() == (finished[0] / weights.name).read_bytes()
    assert weights.stat().st_mode == (out / "config.json").stat().st_mode
    (out / "report.json").unlink()
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(FileExistsError, match="holds a drafter and no checkpoint"):
        dj.train(model, out, steps=60, **DATA, **SMALL)


def test_a_damaged_checkpoint_or_a_later_format_is_named(model, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "copy")
    (out / "report.json").unlink()
    largest = max(contents(out / "checkpoints"), key=os.path.getsize)
    flipped = bytearray(largest.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    for damaged in (flipped, flipped[:100]):
        largest.write_bytes(damaged)
        with pytest.raises(OSError, match=r"could not be read at step 60: .{,300}$"):
            dj.train(model, out, steps=60, **DATA, **SMALL)
    (out / "run.json").write_text(json.dumps({"format": 2, "settings": {}}))
    with pytest.raises(ValueError, match="has format 2"):
        dj.train(model, out, steps=60, **DATA, **SMALL)


def test_two_runs_cannot_share_a_folder(model, tmp_path):
    with (
        training.folder.RunFolder(tmp_path, training.team.Team()),
        pytest.raises(RuntimeError, match="another run is using"),
    ):
        dj.train(model, tmp_path)


def test_a_loss_that_is_not_finite_stops_the_run_before_any_checkpoint_of_it(model, finished, tmp_path, monkeypatch):
    step, options = training.train_step, {"captures": finished[0] / "answers", "steps": 9, **SMALL}

    def diverge(state, target, lesson, rate, objective):
        scales = jax.numpy.where(rate < 0.007, np.nan, state.tap_scales)
        return step(state.replace(tap_scales=scales), target, lesson, rate, objective)

    with monkeypatch.context() as patch, pytest.raises(FloatingPointError, match="loss at step 4 is NaN or infinite"):
        patch.setattr(programs, "train_step", diverge)
        dj.train(model, tmp_path, checkpoint_seconds=0, **options)
    assert not (tmp_path / "config.json").exists()
    assert dj.train(model, tmp_path, **options).steps == 9


def test_captures_that_do_not_fit_are_named(model, finished, captures, tmp_path):
    def refused(message, model=model, captures=captures, **options):
        with pytest.raises(ValueError, match=message):
            dj.train(model, tmp_path / "out", captures=captures, steps=1, **SMALL, **options)

    tuned = tiny.weights(tiny.QWEN3)
    tuned["model.layers.1.mlp.down_proj.weight"] *= 1.1
    refused("holds captures from another target", model=tiny.write(tmp_path / "other", tiny.QWEN3, tuned))
    refused(r"of other taps: \[0, 1\], not \[2\]", taps=[2])
    refused("need captures made with final_state", kl=1)
    refused("cannot go with them", prompts=PROMPTS)
    [shard] = (damaged := shutil.copytree(captures, tmp_path / "damaged")).iterdir()
    with safetensors.safe_open(shard, "numpy") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(shard)
    tensors["states"][-1, 0, 0] ^= 1
    safetensors.numpy.save_file(tensors, shard, metadata)
    refused(f"{shard.name} is damaged: record 399", captures=damaged)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["run.json"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"steps": 5, "minutes": 1}, "not both"),
        ({"minutes": float("nan")}, "minutes must be a number"),
        ({"family": "eagle"}, "family must be one of dflash, dflash2, dspark"),
        ({"optimizer": None}, "optimizer must be one of muon, adamw"),
        ({"kl": 0}, "must be above 0"),
        ({"rank": 4}, "no effect on the dflash family"),
        ({"taps": [3]}, "from -1 to 2"),
        ({"anchors": 9, "tokens": 8}, "exceeds"),
        ({"openers": "Write"}, "list of texts"),
        ({"prompts": []}, "at least one prompt"),
        ({"prompts": [[1], [48]]}, r"prompts\[1\]: a token id"),
        ({"prompts": [[1], [2] * 128]}, r"prompts\[1\]: its 128 tokens leave no room"),
        ({"prompts": [[1], [1]]}, "nothing to train on"),
        ({"prompts": ["text"]}, "token ids only"),
        ({}, "only a model with a chat template writes its own prompts"),
    ],
)
def test_bad_options_are_named_before_any_work(model, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        dj.train(model, tmp_path, **options)
    assert list(tmp_path.iterdir()) == []


def test_the_command_trains_from_nothing_within_a_budget_in_minutes(chat_model, tmp_path, capsys):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    flags += ["--minutes", "0.05", "--held-out", "3", "--openers", "Write", "Solve", "--json"]
    assert main(["train", "--model", str(chat_model), "--out", str(tmp_path), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["held_out"] == 3 and report["steps"] >= 1 and report["training_seconds"] >= 0.75
    engine = dj.Engine.from_pretrained(chat_model, drafter=tmp_path)
    prompts = [
        engine.tokenizer.wrapped.decode(each.tokens[: each.prompt_length]) for each in Captures(tmp_path / "answers")
    ]
    assert {prompt[:18] for prompt in prompts} == {"<|turn|>user:Write", "<|turn|>user:Solve"}
    assert all(prompt.endswith("<|end|><|turn|>assistant:") for prompt in prompts)
    assert main(["train", "--out", str(tmp_path), "--steps", "0"]) == 1
    assert capsys.readouterr().err.startswith("dflash-jax: error: steps must be")


def test_the_names_in_a_checkpoint_are_fixed(target):
    """Stored checkpoints depend on them."""
    drafter = training.starting_drafter(target, training.Recipe(layers=1))
    lesson = training.Lesson(training.Batch(*[np.zeros(1, int)] * 7), np.ones((1, 96)), None)
    names = [name for name, _ in named(training.TrainState.create(drafter, lesson, fine_tuning=False))]
    assert zlib.crc32(" ".join(names).encode()) == 1248125130, names
