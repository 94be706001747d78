"""The per-round trace, and the pictures."""

import dataclasses
import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import dflash_jax as dj
from dflash_jax.analysis import BenchReport, Measurement, plot_acceptance, plot_training, plot_tree, trace
from dflash_jax.analysis.spelling import spell
from dflash_jax.engine.text import Tokenizer
from tests.doubles import Follower, Scripted, Table, greedy

pytestmark = pytest.mark.usefixtures("one_shape")

COUNTER = Table.following([*range(1, 50), 0])
# The right path is 0, 2, 4: it passes a wrong sibling, whose child holds the right token for its place.
PARENTS, SHIFTS = [0, 0, 0, 1, 2], [0, 20, 0, 0, 0]


@pytest.fixture(scope="module")
def engine():
    return dj.Engine(COUNTER, Scripted(jnp.arange(50)[None], jnp.array(PARENTS), jnp.array(SHIFTS)), max_batch=1)


@pytest.fixture(scope="module")
def rounds(engine):
    return trace(engine, [[0]], greedy(15))[0]


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_trace_takes_the_engines_page_size(engine, rounds):
    class InTwelves(Table):
        def empty_cache(self, pages, page_size, slots=1):
            assert page_size == 12
            return super().empty_cache(pages, page_size)

    target = InTwelves.following([*range(1, 50), 0])
    [traced] = trace(dj.Engine(target, engine.drafter, max_batch=1, page_size=12), [[0]], greedy(15))
    assert traced.token_ids == rounds.token_ids


def test_the_arrays_of_known_rounds(rounds):
    assert rounds.token_ids == list(range(1, 16))
    assert rounds.counts.tolist() == [3, 3, 3, 3, 2]
    assert rounds.tokens[:2].tolist() == [[1, 22, 2, 3, 3], [4, 25, 5, 6, 6]]
    assert rounds.parents.tolist() == [PARENTS] * 5
    np.testing.assert_array_equal(rounds.choices, rounds.tokens + 1)
    # The budget cuts the last path short.
    assert rounds.path[-2:].tolist() == [[0, 2, 4, 0, 0], [0, 2, 0, 0, 0]]
    assert rounds.accepted[-2:].astype(int).tolist() == [[1, 0, 1, 0, 1], [1, 0, 1, 0, 0]]


def test_each_prompt_has_its_own_rounds_or_none(engine):
    traces = trace(engine, [[0]] * 3, [greedy(4), greedy(1), greedy(0)])
    assert [each.tokens.shape for each in traces] == [(1, 5), (0, 5), (0, 5)]
    assert trace(engine, []) == []


def test_a_trace_is_what_the_engine_does(chat_model):
    """With a rule that is not hashable, a prompt of two chunks, guidance and a stop string."""

    @dataclasses.dataclass
    class Rule:
        coin: dj.CoinRule

        def __call__(self, tree, choices):
            return self.coin(tree, choices)

    tokenizer = Tokenizer.load(chat_model)
    a, b = tokenizer.wrapped.convert_tokens_to_ids(["a", "b"])
    table = Table(jnp.full((258, 258), -30.0).at[:, jnp.array([a, b])].set(np.random.RandomState(0).rand(258, 2)))
    engine = dj.Engine(table, Follower(3), tokenizer=tokenizer, accept_rule=Rule(dj.CoinRule()), prefill_chunk=32)
    chats, negatives = [[{"role": "user", "content": "b"}]], ["b"]
    params = dj.SamplingParams(seed=1, max_new_tokens=60, guidance_scale=3, stop="abba")
    [rounds] = trace(engine, chats, params, negative_prompts=negatives)
    [out] = engine.generate([engine.encode(chats[0])], params, negative_prompts=negatives)
    assert (rounds.token_ids, rounds.counts.tolist()) == (out.token_ids, out.accept_lengths)
    assert (out.finish_reason, rounds.spellings[a]) == ("stop", "a")


def test_tokens_without_a_text_of_their_own_are_still_spelt(chat_model):
    tokenizer = Tokenizer.load(chat_model)
    space, half, _ = tokenizer.wrapped.encode(" é")
    spellings = spell(tokenizer, [space, half, 257, 270], np.array([space]))
    assert spellings == {space: " ", half: "Ã", 257: "<|end|>", 270: "270"}


def test_what_cannot_be_traced(engine, chat_model):
    with pytest.raises(ValueError, match="list of prompts"):
        trace(engine, "text")
    with pytest.raises(ValueError, match="more nodes than the 5"):
        trace(engine, [[0]], greedy(15), nodes=6)
    with pytest.raises(RuntimeError, match=r"prompts\[1\] failed: .*NaN"):
        trace(
            dj.Engine(Table(COUNTER.embedding.at[9].set(jnp.nan)), engine.drafter, max_batch=1), [[0], [8]], greedy(4)
        )
    with pytest.raises(ValueError, match="regex cannot be traced"):
        trace(dj.Engine.from_pretrained(chat_model), ["a"], greedy(4, regex="a+"))


def test_acceptance_from_traces_completions_and_a_bench_report(rounds, ax):
    out = dj.Completion([0] * 4, None, "length", None, 0, None, [1, 2], 0, 0, 0, 0)
    plain = Measurement("plain", 1, 1, 1, [], 1, 1, 1, 1)
    report = BenchReport(1, 1, "cpu", "float32", None, [], [plain, dataclasses.replace(plain, name="mine")], None)
    for results, label in [(rounds, r"$\nonsense$"), ([out, out], None), (report, None)]:
        assert plot_acceptance(results, label=label, ax=ax) is ax
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[1, 100], [2, 80], [3, 0]],
        [[1, 50], [2, 0]],
        [[1, 0]],
    ]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"$\nonsense$", "mine"]
    ax.figure.draw_without_rendering()  # Would raise if the label were mathematics.


def test_training_curves_of_a_run_under_way_and_then_finished(tmp_path, ax):
    rows = [{"step": 1, "loss": 3.0}, {"step": 1, "tau": 1.5}, {"step": 2, "loss": 2.0}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 3, "lo')
    assert plot_training(tmp_path, ax=ax) is ax
    (tmp_path / "report.json").write_text(json.dumps({"steps": 2, "tau": 2.0, "old_tau": 1.25}))
    plot_training(str(tmp_path), "tau", ax=ax)
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 3], [2, 2]], [[0, 1.25], [1, 1.5], [2, 2]]]


def test_a_tree_shows_its_tokens_as_text_and_marks_its_path(rounds):
    spellings = rounds.spellings | {4: r"$\nonsense$", 25: " a\n", 5: "x" * 30}
    ax = plot_tree(dataclasses.replace(rounds, spellings=spellings), 1)
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == [r"$\nonsense$", r"␣a\n", "x" * 13 + "…", "6", "6", "7"]
    faces = [text.get_bbox_patch().get_facecolor() for text in ax.texts]
    assert [faces.index(face) for face in faces] == [0, 1, 2, 1, 2, 5]
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 6
    pyplot.close(ax.figure)


def test_what_cannot_be_plotted(rounds, engine, tmp_path):
    [empty] = trace(engine, [[0]], greedy(1))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    for call, message in [
        (lambda: plot_tree(rounds, 5), "round must be an integer from -5 to 4"),
        (lambda: plot_tree([rounds]), "one Trace, not a list"),
        (lambda: plot_tree(empty), "no rounds"),
        (lambda: plot_acceptance([empty]), "no rounds"),
        (lambda: plot_acceptance([1, 2]), "not a int"),
        (lambda: plot_training(tmp_path, "speed"), "one of loss, tau"),
        (lambda: plot_training(tmp_path, "tau"), "has not measured tau"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(FileNotFoundError, match=r"no metrics\.jsonl"):
        plot_training(tmp_path / "other")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n{"st\n')
    with pytest.raises(ValueError, match="line 2"):
        plot_training(tmp_path)


def test_matplotlib_is_imported_late_and_named_if_missing(rounds, monkeypatch):
    code = "import sys, dflash_jax.analysis; print(*{'matplotlib', 'IPython'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"dflash-jax\[plots\]"):
        plot_tree(rounds)
