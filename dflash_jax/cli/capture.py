"""`dflash-jax capture`."""

import dataclasses
import json
from pathlib import Path

import tyro

from dflash_jax import checks
from dflash_jax.capture import Header, import_torch_files, summarise
from dflash_jax.engine import Engine
from dflash_jax.engine.text import Text


@dataclasses.dataclass(frozen=True)
class CaptureFolder:
    """Summarise a folder of captures and check every record, or import .pt files into a new one."""

    folder: tyro.conf.Positional[Path]
    """As written by generate --capture."""
    import_pt: Path | None = None
    """A folder with one .pt file for each request. It needs torch, --model and --taps."""
    model: str | None = None
    """The hub id or folder of the model that made the .pt files."""
    taps: tuple[int, ...] = ()
    """The layers whose outputs they hold, from 0. vLLM's ids are each one more."""
    json: bool = False
    """Print the summary as one JSON object."""

    def run(self) -> None:
        if len({self.import_pt is None, self.model is None, not self.taps}) > 1:
            raise ValueError("--import-pt, --model and --taps go together")
        left_out = []
        if self.import_pt and self.model:
            engine = Engine.from_pretrained(self.model, drafter=None, dtype="bfloat16")
            taps = checks.taps("--taps", self.taps, engine.target.layer_count)
            header = Header.of(engine.target, self.model, engine.fingerprint, taps)
            left_out = import_torch_files(self.import_pt, self.folder, header, _before_reply(engine))
            if len(left_out) == len(list(self.import_pt.expanduser().glob("*.pt"))):
                raise RuntimeError("\n".join(left_out))
        summary = summarise(self.folder)
        print(json.dumps(dataclasses.asdict(summary)) if self.json else summary)
        if faults := left_out + summary.faults:
            raise RuntimeError("\n".join(faults))


def _before_reply(engine: Engine) -> list[int]:
    if not (engine.tokenizer and engine.tokenizer.wrapped.chat_template):
        return []
    _, text = engine.tokenizer.around_message(engine.target.max_context, {})
    return engine.tokenizer.encode([Text(text, templated=True)])[0]
