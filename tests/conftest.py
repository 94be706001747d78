import gc
import importlib.util
import os
from pathlib import Path

# Test workers share the GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pytest
import tokenizers
import transformers

from dflash_jax.drafters import load_drafter
from dflash_jax.engine import costs, scheduler
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.plan import Plan
from dflash_jax.models import load_target
from pallas_kernels import product
from pallas_kernels.sampling import draw
from tests import tiny
from tests.sorted_cuts import cuts_by_sorting

jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes millions of objects that last, and little garbage.
gc.set_threshold(100_000)
gc.freeze()

# The programs are tiny, so optimising them costs far more than it saves. These flags would change a GPU's code too, and
# XLA reads them before JAX can say which device it has.
CPU_ONLY = os.environ.get("JAX_PLATFORMS") == "cpu" or importlib.util.find_spec("jax_plugins") is None
if CPU_ONLY:
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1 --xla_backend_extra_options=xla_cpu_disable_tiled_emitter",
    )

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}"
    "<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% if enable_thinking is false %}!{% endif %}{% endif %}"
)


def pytest_configure(config):
    """xdist's default deals out neighbouring tests, so each worker would compile the programs that they share."""
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many engines compile the same programs, so the run's workers and their subprocesses share them all."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    programs = jax.config.jax_compilation_cache_dir or str(folder / "programs")
    options = {"jax_compilation_cache_dir": programs, "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    # Where Python may not write bytecode beside its source, each subprocess would compile all that it imports.
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")


@pytest.fixture(scope="module", autouse=True)
def free_programs():
    """Each kernel of a CPU's program takes memory mappings, of which Linux allows a process 65,530."""
    yield
    if CPU_ONLY:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module", autouse=True)
def quick_to_compile(request):
    """Two of the CPU's ways to run fast are a quarter of each program, so most files take plain equivalents."""
    with pytest.MonkeyPatch.context() as patch:
        if CPU_ONLY and not request.node.get_closest_marker("as_shipped"):
            patch.setattr(draw, "reference_cuts", cuts_by_sorting)
            patch.setattr(product, "_CPU_FEW_ROWS", 0)
        yield


@pytest.fixture(scope="module")
def one_shape():
    """For files that are not about scheduling: an engine takes one size of batch, of prefill and of automatic tree."""

    def as_on_a_cpu(*models, max_batch=None, choose=Limits.choose, **sizes):
        return choose(*models, max_batch=8 if max_batch is None else max_batch, **sizes)

    def lone_prompts(*arguments, together, shapes=Limits.prefill_shapes):
        return shapes(*arguments, together=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Limits, "choose", as_on_a_cpu)
        patch.setattr(Limits, "batch_bucket", lambda limits, requests: limits.max_batch)
        patch.setattr(Limits, "prefill_shapes", lone_prompts)
        patch.setattr(Plan, "_node_counts", lambda plan, sequences, most: [most if most <= 16 else 4])
        yield


@pytest.fixture(params=[False, True], ids=["round by round", "bursts dispatched ahead"])
def schedule(request, monkeypatch):
    for module in (scheduler, costs):
        monkeypatch.setattr(module, "on_gpu", lambda: request.param)


@pytest.fixture(params=["xla", "triton"])
def implementation(request):
    """The Triton kernels are compiled on a GPU, and interpreted elsewhere."""
    return request.param


@pytest.fixture(scope="session")
def golden():
    return dict(np.load(Path(__file__).parent / "golden" / "outputs.npz"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return load_target(tiny.write(tmp_path_factory.mktemp("target"), tiny.QWEN3), dtype="float32")


@pytest.fixture(scope="session")
def dflash(tmp_path_factory, target):
    return load_drafter(tiny.write(tmp_path_factory.mktemp("drafter"), tiny.DRAFTERS["sliding"]), target)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A folder with a byte tokenizer of 258 tokens, a chat template, and a head padded to 272."""
    folder = tiny.write(tmp_path_factory.mktemp("chat"), tiny.LLAMA | {"vocab_size": 272, "eos_token_id": 257})
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|turn|>", "<|end|>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE).save_pretrained(folder)
    return folder
