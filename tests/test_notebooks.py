"""The notebooks run at small sizes on a tiny model, and are committed with the outputs of a real run."""

import ast
import json
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from matplotlib import pyplot

from tests import tiny

NOTEBOOKS = {path.stem: path for path in sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))}
SMALL = {"NEW_TOKENS": 14, "PROMPTS": 8, "STEPS": 8, "TOKENS": 256, "DRAWS": 64}
PRINTED = {
    "1_quick_start": "the same tokens: True",
    "2_capture_train_compare": "stopped at step .*8 steps.*trained here",
    "3_own_drafter_and_rule": "Passed, same text.*(inconclusive|consistent distribution).*FAILED, lossy",
    "4_pure_functions": "differs from resident attention.*accepted",
    "5_compressed_state": "4 entries",
}


def code_cells(name):
    return [cell for cell in json.loads(NOTEBOOKS[name].read_bytes())["cells"] if cell["cell_type"] == "code"]


def run(source, namespace):
    """As a kernel would, but in this process, which has JAX imported and many programs compiled."""
    statements = ast.parse(source).body
    shown = statements.pop().value if isinstance(statements[-1], ast.Expr) else ast.parse("None", mode="eval").body
    exec(compile(ast.Module(statements, []), "<cell>", "exec"), namespace)
    getattr(eval(compile(ast.Expression(shown), "<cell>", "eval"), namespace), "_repr_html_", str)()
    figures = pyplot.get_fignums()
    for number in figures:
        pyplot.figure(number).draw_without_rendering()
    pyplot.close("all")
    return len(figures)


@pytest.fixture(scope="module")
def model(tmp_path_factory, chat_model):
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("notebooks") / "model")
    config = json.loads((folder / "config.json").read_text())
    return tiny.write(folder, config | {"num_hidden_layers": 1, "max_position_embeddings": 128})


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """A background job inherits a SIGINT that is ignored, and a kernel restores it."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pyplot.switch_backend("agg")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs(name, model, kernel, one_shape, capsys):
    namespace, pictures = {"__name__": "__main__"}, 0
    for cell in code_cells(name):
        pictures += run("".join(cell["source"]), namespace)
        if "parameters" in cell["metadata"].get("tags", ()):
            namespace |= SMALL | {"MODEL": model}
    assert pictures == sum("image/png" in out.get("data", ()) for cell in code_cells(name) for out in cell["outputs"])
    assert re.search(PRINTED[name], capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_was_saved_after_a_clean_run(name):
    cells = code_cells(name)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not {"error", "stderr"} & {out.get("name", out["output_type"]) for cell in cells for out in cell["outputs"]}
    assert NOTEBOOKS[name].stat().st_size < 120_000
