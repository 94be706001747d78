"""`dflash-jax train`."""

import dataclasses
import json
import logging
import signal
from pathlib import Path
from typing import Literal

import jax
import tyro
from jax.sharding import Mesh

from dflash_jax.cli.cluster_flags import ClusterFlags
from dflash_jax.cli.engine_flags import EngineFlags
from dflash_jax.cli.sampling_flags import json_object
from dflash_jax.training import Recipe, train
from dflash_jax.training.team import Team


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeFlags(Recipe):
    """None takes a default that suits the model, the device and --init."""

    def __post_init__(self) -> None:
        """Leaves the checks to `train`, for the parser would garble their messages."""


@dataclasses.dataclass(frozen=True)
class Train:
    """Train a drafter. With neither --prompts nor --captures, the model writes its own prompts."""

    out: Path
    """A new or empty folder, which --drafter then takes. The same command again resumes."""
    model: str = EngineFlags.model
    """A hub id or folder."""
    prompts: Path | None = None
    """For the model to answer: JSON Lines with "prompt" or "messages" on each line, or plain text with one a line."""
    captures: Path | None = None
    """A folder from generate --capture, to train on instead."""
    eval_prompts: Path | None = None
    """Prompts to measure on. Default: some of the training data."""
    init: str | None = None
    """The hub id or folder of a drafter to fine-tune."""
    raw: bool = False
    """Continue texts as they are, without the chat template."""
    template_options: str = "{}"
    """JSON for the chat template, such as '{"enable_thinking": false}'."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """Default: bfloat16 on a GPU, float32 on a CPU."""
    json: bool = False
    """Print the report as one JSON object."""
    recipe: tyro.conf.OmitArgPrefixes[RecipeFlags] = dataclasses.field(default_factory=RecipeFlags)
    cluster: tyro.conf.OmitArgPrefixes[ClusterFlags] = dataclasses.field(default_factory=ClusterFlags)

    def run(self) -> None:
        names = "prompts", "captures", "eval_prompts", "init", "raw", "dtype"
        options = {name: getattr(self, name) for name in names} | dataclasses.asdict(self.recipe)
        with Team(Mesh(jax.devices(), ("data",))):  # So that one process's bad flag stops the others.
            template, mesh = json_object("--template-options", self.template_options), self.cluster.mesh()
        logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs each failure that it raises, at length.
        if not (leads := jax.process_index() == 0):
            logging.getLogger("dflash_jax").setLevel(logging.ERROR)
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's notice saves the step too.
        try:
            report = train(self.model, self.out, template_options=template, mesh=mesh, **options)
        finally:
            signal.signal(signal.SIGTERM, before)
        if leads:
            print(json.dumps(dataclasses.asdict(report)) if self.json else report)
