"""The README and docs: their Python runs, their commands parse, and their links lead somewhere."""

import ast
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import tokenizers
import transformers
import tyro

import dflash_jax as dj
from dflash_jax import cli
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.plan import Plan
from tests import tiny, tiny_v4

ROOT = Path(__file__).parent.parent
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The examples use SmolLM2's ids, so its stand-in has as many.
SIZES = {"vocab_size": 49152, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 2048}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}


def blocks(page, language):
    """Each is padded to start on its own line of the page, so that a traceback points there."""
    text = PAGES[page]
    return [
        "\n" * text.count("\n", 0, found.start(2)) + found[2] for found in FENCE.finditer(text) if found[1] == language
    ]


def commands(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        for _, command in itertools.groupby(words, lambda word: set(word) <= set("();<>|&")):
            if arguments := list(itertools.dropwhile(lambda word: word != "dflash-jax", command)):
                yield arguments[1:]


def prose(page):
    return FENCE.sub("", PAGES[page])


@pytest.fixture(scope="module")
def hub(tmp_path_factory, chat_model):
    """A tiny folder for each model that the examples name."""
    root = tmp_path_factory.mktemp("hub")
    model = tiny.write(root / "model", tiny.LLAMA | SIZES | {"eos_token_id": 2})
    special = ["<|padding|>", "<|turn|>", "<|end|>"]
    tokens = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġ{index}" for index in range(len(tokens), SIZES["vocab_size"])]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(model)
    shutil.copy(chat_model / "chat_template.jinja", model)

    taps = {"num_target_layers": 1, "dflash_config": {"mask_token_id": 0, "target_layer_ids": [-1, 0]}}
    drafter = tiny.write(root / "drafter", tiny.DRAFTER | SIZES | taps)
    first_layer = {name: tiny_v4.CONFIG[name][:1] for name in ("layer_types", "mlp_layer_types")}
    tensors = {name: each for name, each in tiny_v4.weights().items() if not re.match(r"model\.layers\.[^0]", name)}
    sizes = {"num_hidden_layers": 1, "hc_sinkhorn_iters": 1}
    v4 = tiny_v4.write(root / "v4", tiny_v4.CONFIG | first_layer | sizes, tensors)
    return {SMOLLM2: model, "Qwen/Qwen3-4B": model, "z-lab/Qwen3-4B-DFlash-b16": drafter, "path/to/a/small/v4": v4}


@pytest.fixture
def reader(hub, tmp_path, monkeypatch):
    """A reader's working folder, with the files that the pages take as given, and a hub of tiny models."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: hub[name])
    Path("questions.jsonl").write_text("".join(json.dumps({"prompt": f"{n} + {n}?"}) + "\n" for n in range(4)))

    def train_briefly(*arguments, minutes=None, train=dj.train, **options):
        brief = {"steps": 2, "answers": 4, "max_new_tokens": 8, "layers": 1, "tokens": 64, "anchors": 4}
        return train(*arguments, **options | brief)

    monkeypatch.setattr(dj, "train", train_briefly)


@pytest.fixture
def few_programs(monkeypatch):
    """Compiling is nearly all of the cost, so engines get the same sizes and a short draft, and share programs."""

    def choose(*models, choose=Limits.choose, **sizes):
        pool = {} if sizes.get("offload") else {"kv_tokens": None}
        return choose(*models, **sizes | pool | {"max_batch": 1, "max_context": None})

    monkeypatch.setattr(Limits, "choose", choose)
    monkeypatch.setattr(Plan, "_node_counts", lambda plan, sequences, most: [min(most, 2)])


@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if blocks(page, "python")])
def test_the_python_runs(page, reader, few_programs):
    if 'Captures("captures")' in PAGES[page] and 'capture="captures"' not in PAGES[page]:
        engine = dj.Engine.from_pretrained(SMOLLM2)
        engine.generate(["Once upon a time"], dj.SamplingParams(max_new_tokens=20), capture="captures")
    namespace = {"__name__": "__main__"}
    for source in blocks(page, "python"):
        exec(compile(source, ROOT / page, "exec"), namespace)


@pytest.mark.parametrize(
    "arguments", [pytest.param(each, id=f"{page}:{each[0]}") for page in sorted(PAGES) for each in commands(page)]
)
def test_a_command_parses(arguments, monkeypatch):
    class Parsed(Exception):
        """Stops `main` before it runs the command."""

    def parse_only(*given, parse=tyro.extras.subcommand_cli_from_dict, **options):
        raise Parsed(parse(*given, **options))

    monkeypatch.setattr(tyro.extras, "subcommand_cli_from_dict", parse_only)
    with pytest.raises(Parsed):
        cli.main(arguments)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        if not (anchor and path.exists()):
            return path.exists()
        headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_readme_lists_every_page():
    assert {"README.md", *re.findall(r"^\| \[.*?\]\((.*?)\)", prose("README.md"), re.MULTILINE)} == PAGES.keys()


def test_the_kernels_page_lists_every_op():
    ops = {
        node.name
        for path in ROOT.glob("pallas_kernels/**/*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and "implementation: Implementation" in ast.unparse(node.args)
        if not node.name.startswith("_") and path.stem not in ("backend", "tiles")
    }
    assert ops
    assert ops - set(re.findall(r"(\w+)`", prose("docs/kernels.md"))) == set()
