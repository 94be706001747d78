"""Training on several devices and in several processes gives what one device gives."""

import contextlib
import dataclasses
import functools
import gc
import io
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import _jax
from orbax.checkpoint import v1 as orbax

import dflash_jax as dj
from dflash_jax import training
from dflash_jax.capture import Captures, Record
from dflash_jax.cli import main
from dflash_jax.sharding import AXIS
from dflash_jax.training import Objective, Recipe, Texts, TrainState
from dflash_jax.training.metrics import Metrics
from dflash_jax.training.team import Team
from tests import tiny, tiny_v4

FLAGS = ["--family=dspark", "--rank=8", "--layers=1", "--block-size=4", "--tokens=64", "--anchors=16"]
FLAGS += ["--max-new-tokens=12", "--held-out=3"]
EIGHT_STEPS = ["--steps=8", "--answers=9"]
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


@pytest.fixture(scope="module", autouse=True)
def on_a_cpu():
    """Not a mark, for a process that runs this file must join the other before JAX looks for devices."""
    if jax.default_backend() != "cpu":
        pytest.skip("these need four CPU devices")


def mesh_of(*shape):
    return jax.make_mesh(shape, ("a", "b")[: len(shape)], devices=jax.devices()[-np.prod(shape) :])


def texts_of(layers=0):
    """Texts cross from one device's rows to the next's, and the last devices' anchors are padding."""

    def record(tokens, prompt_length):
        bits = np.random.RandomState(0).randint(100, size=(len(tokens) - 1, layers, 48)).astype(np.uint8)
        return Record(tokens.astype(np.int32), prompt_length, bits, np.full(bits.shape[:2], 0.1, np.float32))

    return Texts.of([record(tiny.TOKENS[40:52], 4), record(tiny.TOKENS[:30], 21)], 44)


def test_a_loop_of_your_own_takes_the_same_steps_on_a_mesh(target):
    """DFlash2, from captures. The next test has DFlash, and the command's tests have DSpark."""
    recipe = Recipe(family="dflash2", layers=1, block_size=4, taps=(0, 1), rank=8)
    drafter = training.starting_drafter(target, recipe)
    objective = recipe.objective(drafter)

    def run(mesh):
        own, batches = training.replicate(target, mesh), texts_of(2).shuffled(32, mesh=mesh)
        lessons = (training.prepare(own, batch, drafter.taps) for batch, _ in batches)
        state, history = TrainState.create(drafter, next(lessons), fine_tuning=False, optimizer="adamw"), []
        step = jax.jit(functools.partial(training.train_step, objective=objective), donate_argnums=0)
        for lesson in itertools.islice(lessons, 3):
            state, results = step(state, own, lesson, 1e-3)
            history.append(np.asarray(results))
        assert {part.data.shape for part in lesson.taps.addressable_shards} == {(44 // (mesh.size if mesh else 1), 96)}
        return history, state

    ours, wanted = run(mesh_of(2, 2)), run(None)
    jax.tree.map(close, ours, wanted)
    for leaf in jax.tree.leaves(ours[1]):
        assert len({np.asarray(copy.data).tobytes() for copy in leaf.addressable_shards}) == 1


def test_the_loss_can_be_differentiated_from_outside_the_mesh_with_kernels_inside(target, dflash):
    config = dataclasses.replace(target.decoder.config, implementation="triton")
    with_kernels = target.replace(decoder=target.decoder.replace(config=config))
    batch, _ = next(texts_of(2).shuffled(8))

    def slopes(target, batch):
        lesson = training.prepare(target, batch, dflash.taps)
        return jax.jit(jax.value_and_grad(training.loss), static_argnums=3)(dflash, target, lesson, Objective())

    jax.tree.map(close, slopes(with_kernels, batch.divided(mesh_of(2))), slopes(target, batch))


def test_a_state_goes_through_orbax_from_one_mesh_to_another(target, tmp_path):
    drafter = training.starting_drafter(target, Recipe(family="dspark", layers=1, taps=(0, 1), rank=8))
    lesson = training.prepare(target, next(texts_of(2).in_order(4, mesh=mesh_of(4))), drafter.taps)
    state = TrainState.create(drafter, lesson, fine_tuning=True)
    orbax.save(tmp_path / "state", state)
    like = training.replicate(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state), mesh_of(2))
    restored = orbax.load(tmp_path / "state", like)
    jax.tree.map(np.testing.assert_array_equal, restored, state)
    assert {len(leaf.devices()) for leaf in jax.tree.leaves(restored)} == {2}


@pytest.mark.parametrize("family, mix", [("dflash2", (1, 0, 0)), ("dspark", (0.1, 0.2, 1.8))])
def test_the_divided_programs_lower_for_eight_h100s(target, family, mix):
    target = jax.tree.map(lambda x: x.astype(jnp.bfloat16), target)
    drafter = training.starting_drafter(target, Recipe(family=family, layers=1))
    card = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    mesh = jax.sharding.AbstractMesh((8,), (AXIS,), (jax.sharding.AxisType.Auto,), abstract_device=card)

    def programs(target, drafter, batch):
        lesson = training.prepare(target, batch, drafter.taps, final_state=True)
        state = TrainState.create(drafter, lesson, fine_tuning=False)
        lengths = training.accept_lengths(drafter, target, lesson)
        return training.train_step(state, target, lesson, 0.1, Objective(*mix)), lengths

    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(programs).trace(target, drafter, training.Batch.shapes(512, 64, (), 48, mesh))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = ["span_attention", "span_keys_gradient", "token_losses", "add_and_norm_gradient", "rotate_qkv_gradient"]
    assert all(f'name = "{kernel}"' in text for kernel in kernels + ["convolve_gradient"] * (family == "dflash2"))
    assert all(f"stablehlo.{name}" in text for name in ("all_gather", "reduce_scatter", "all_reduce"))


def command(model, out, *flags):
    return ["train", f"--model={model}", f"--out={out}", "--json", *FLAGS, *flags]


@functools.cache
def engine_of(model):
    return dj.Engine.from_pretrained(model, drafter=None, tree=None, max_context=64, max_batch=1)


def plain_engine(owner, tokens):
    """Drafting would change no answer, and a new engine's programs would take most of each run's time."""
    return contextlib.nullcontext(engine_of(owner.name))


@pytest.fixture(scope="module")
def alone(tmp_path_factory, chat_model):
    """A run on one device, from prompts that the model writes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training.run, "_answering_engine", plain_engine)
        out = tmp_path_factory.mktemp("alone")
        assert main(command(chat_model, out, *EIGHT_STEPS)) == 0
        yield out


def assert_same_run(out, alone):
    def contents(folder):
        rows = [json.loads(line) | {"seconds": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()]
        report = json.loads((folder / "report.json").read_text()) | {"seconds": 0, "training_seconds": 0}
        return rows, report, orbax.load(folder / "checkpoints" / "8")

    ours, wanted = ([each.tokens.tolist() for each in Captures(folder / "answers")] for folder in (out, alone))
    assert ours == wanted
    jax.tree.map(close, contents(out), contents(alone))


def test_a_run_stopped_on_four_devices_ends_on_one(chat_model, alone, tmp_path, monkeypatch, caplog):
    arguments, add = command(chat_model, tmp_path, *EIGHT_STEPS), Metrics.add

    def terminate(self, flight, share):
        if flight.row["step"] == 5:
            signal.raise_signal(signal.SIGTERM)
        add(self, flight, share)

    monkeypatch.setattr(Metrics, "add", terminate)
    with caplog.at_level("DEBUG", "jax._src.dispatch"):
        assert main([*arguments, "--devices=4"]) == 130
    compiled = [each for each in caplog.records if "Finished XLA compilation" in each.message]
    for name in ("prepare", "create", "train_step", "accept_lengths"):
        assert [each.threadName[:7] for each in compiled if name in each.message] == ["compile"], name
    assert (tmp_path / "checkpoints" / "5").is_dir() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert main(arguments) == 0
    assert_same_run(tmp_path, alone)


def be_process(own, root, scenes):
    """Runs each scene's command, and prints what came of them. What a scene is named for befalls process 1 alone."""
    jax.config.update("jax_num_cpu_devices", 2)
    gc.disable()  # It would spend its time on what tracing keeps.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    training.run._answering_engine = plain_engine
    add, clock, results, written = Metrics.add, time.monotonic, {}, []

    def add_or_stop(self, flight, share):
        if (own, scene, flight.row["step"]) == (1, "sigterm", 3):
            signal.raise_signal(signal.SIGTERM)
        if (own, scene, flight.row["step"]) == (1, "failure", 5):
            raise OSError("the disk is gone")
        if (own, scene, flight.row["step"]) == (1, "second interrupt", 5):
            Team._wait_for = interrupt_once
        if (own, scene, flight.row["step"]) == (0, "second interrupt", 5):
            time.sleep(0.5)
        add(self, flight, share)

    def interrupt_once(team, key, wait_for=Team._wait_for):
        Team._wait_for = wait_for
        raise KeyboardInterrupt

    def note_write(event, details):
        writes = event in ("os.mkdir", "os.rename", "os.remove") or (event == "open" and details[2] & os.O_ACCMODE)
        if writes and str(details[0]).startswith(root):
            written.append(str(details[0]))

    sys.addaudithook(note_write)
    Metrics.add = add_or_stop
    for scene, arguments in scenes.items():
        time.monotonic = (lambda: 1000 * clock()) if (own, scene) == (1, "fast clock") else clock
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as error:
            results[scene] = main(arguments), out.getvalue(), error.getvalue()
    print(json.dumps(results | {"written": written}))


@pytest.fixture(scope="module")
def pair(tmp_path_factory, chat_model):
    """The folder of two processes with two devices each, and what each of them made of each scene."""
    root = tmp_path_factory.mktemp("pair")
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = [f"--coordinator-address=127.0.0.1:{free.getsockname()[1]}", "--num-processes=2"]

    def start(own):
        run = command(chat_model, root / "steps", *EIGHT_STEPS)
        scenes = {
            "sigterm": [*run, *joining, f"--process-id={own}"],
            "failure": run,
            "second interrupt": run,
            "the end": [*run, f"--checkpoint-seconds={[600, 0.001][own]}"],
            "finished": run,
            "fast clock": command(chat_model, root / "minutes", "--minutes=0.03"),
            "other seed": command(chat_model, root / "seeds", f"--seed={own}"),
            "other folder": command(chat_model, root / f"folder-{own}"),
            "odd devices": [*run, "--devices=3"],
            "other devices": [*run, f"--devices={2 + 2 * own}"],
            "one bad flag": [*run, "--template-options=" + "{}"[: 2 - own]],
        }
        arguments = [sys.executable, "-m", "tests.test_data_parallel", json.dumps([own, str(root), scenes])]
        return subprocess.Popen(arguments, stdout=subprocess.PIPE, cwd=Path(__file__).parent.parent, text=True)

    processes = [start(0), start(1)]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return root, *(json.loads(output.splitlines()[-1]) for output in outputs)


def test_two_processes_give_the_one_process_run_and_only_the_first_writes(pair, alone):
    root, first, second = pair
    assert_same_run(root / "steps", alone)
    assert json.loads(first["the end"][1])["steps"] == 8 and first["finished"] == first["the end"]
    assert second["the end"] == second["finished"] == [0, "", ""]
    assert str(root / "steps" / "metrics.jsonl") in first["written"] and second["written"] == []


def test_a_signal_or_a_failure_in_one_process_stops_both(pair):
    _, first, second = pair
    assert first["sigterm"] == second["sigterm"] and first["sigterm"][0] == 130
    assert "stopped at step 3, which is saved" in first["sigterm"][2]
    assert first["failure"] == [1, "", "dflash-jax: error: process 1: the disk is gone\n"]
    assert second["failure"] == [1, "", "dflash-jax: error: the disk is gone\n"]
    assert first["second interrupt"] == [130, "", "dflash-jax: process 1 was interrupted\n"]
    assert second["second interrupt"][0] == 130


def test_a_budget_in_minutes_goes_by_the_first_processs_clock(pair):
    _, first, second = pair
    assert first["fast clock"][0] == second["fast clock"][0] == 0
    assert 0.45 <= json.loads(first["fast clock"][1])["training_seconds"] < 20


@pytest.mark.parametrize(
    "scene, message",
    [
        ("other seed", "process 1 has seed=1, and process 0 0"),
        ("other folder", "folder-1 is not the folder that the first process writes"),
        ("odd devices", "--devices 3 cannot be taken equally from 2 processes"),
        ("other devices", "process 1 has devices=[0, 1, "),
        ("one bad flag", "--template-options"),
    ],
)
def test_processes_that_do_not_match_are_both_told(pair, scene, message):
    for process in pair[1:]:
        assert process[scene][0] == 1 and message in process[scene][2]


def test_a_refused_run_leaves_no_folder(target, tmp_path):
    def refused(message, model, **options):
        with pytest.raises(ValueError, match=message):
            dj.train(model, tmp_path / "runs" / "out", prompts=[[1], [2]], **options)
        assert not (tmp_path / "runs").exists()

    engine, folder = dj.Engine(target), tiny.write(tmp_path / "model", tiny.QWEN3)
    refused("tokens=62 cannot be divided among 4 devices; try 64", engine, mesh=mesh_of(4), tokens=62)
    refused("anchors=7 cannot be divided among 2 devices", engine, mesh=mesh_of(2), anchors=7)
    refused("mesh must be a jax.sharding.Mesh, not 2", engine, mesh=2)
    refused("not a tensor-parallel one", divided := dj.Engine.from_pretrained(folder, mesh=mesh_of(2)))
    with pytest.raises(ValueError, match="not a tensor-parallel one"):
        training.starting_drafter(divided.target, Recipe())
    refused("not DeepseekV4", tiny_v4.write(tmp_path / "v4", tiny_v4.CONFIG))
    with pytest.raises(ValueError, match="rows=44 cannot be divided among 3 devices"):
        next(texts_of().in_order(3, mesh=mesh_of(3)))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--devices=5", "--devices must be an integer from 1 to 4"),
        ("--num-processes=2", "go together"),
        ("--coordinator-address=127.0.0.1 --num-processes=2 --process-id=0", "must be HOST:PORT"),
        ("--coordinator-address=127.0.0.1:1 --num-processes=2 --process-id=2", "--process-id must be an integer from"),
    ],
)
def test_bad_flags_are_named(tmp_path, capsys, flags, message):
    assert main(command("no model", tmp_path / "out", *flags.split())) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


if __name__ == "__main__":
    be_process(*json.loads(sys.argv[1]))
