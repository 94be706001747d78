"""The `dflash-jax` command."""

import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import tyro

from dflash_jax.decoding.state import check_prompt
from dflash_jax.engine import Completion, Engine
from dflash_jax.engine.prompts import read_prompts
from dflash_jax.engine.text import Conversation
from dflash_jax.models.checkpoint import Checkpoint
from dflash_jax.sampling import SamplingParams


@dataclasses.dataclass(frozen=True)
class Generate:
    """Generate text with speculative decoding."""

    prompt: tyro.conf.Positional[str] = ""
    """The prompt, unless --prompts is given."""
    prompts: Path | None = None
    """A file: JSON Lines with "prompt" or "messages" on each line, or plain text with one prompt a line."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id or folder."""
    drafter: str = "auto"
    """A DFlash hub id or folder, "ngram" or "none". "auto" is n-gram."""
    tree: int | Literal["auto", "none"] | None = "auto"
    """Nodes to verify in a round. "none" takes all that the drafter proposes."""
    raw: bool = False
    """Continue the text as it is, without the chat template."""
    template_options: str = "{}"
    """JSON for the chat template, such as '{"enable_thinking": false}'."""
    json: bool = False
    """Print one completion a line, as JSON."""
    max_new_tokens: int | None = None
    """The most tokens to generate (default: the model's setting, or 256)."""
    temperature: float | None = None
    """0 is greedy. Giving it replaces the model's own way of sampling."""
    seed: int | None = None
    """Repeats a sampled text. Prompt i of a file takes this seed plus i."""
    stop_token_ids: tuple[int, ...] = ()
    """Tokens that end a completion, beside the model's own."""
    ignore_eos: bool = False
    """Carry on past the model's own stop tokens."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """Default: bfloat16 on a GPU, float32 on a CPU."""
    implementation: Literal["triton", "xla"] | None = None
    """Default: the Triton kernels on a GPU, XLA on a CPU."""
    max_batch: int | None = None
    """The most prompts that run together."""
    max_context: int | None = None
    """The most tokens in a prompt and its output together."""
    prefill_chunk: int | None = None
    """Prompt tokens in one pass."""
    kv_tokens: int | None = None
    """The KV pool's capacity."""

    def run(self) -> None:
        prompts, options = self._read_prompts(), self._read_template_options()
        checkpoint = Checkpoint(self.model)
        recommended = checkpoint.generation_config()
        if self.temperature is not None:
            recommended = {"max_new_tokens": recommended.get("max_new_tokens")}
        sampling = self._given("max_new_tokens", "temperature", "seed", "stop_token_ids", "ignore_eos")
        params = dataclasses.replace(SamplingParams.from_generation_config(recommended), **sampling)
        engine = Engine.from_pretrained(
            checkpoint,
            drafter=None if self.drafter.lower() == "none" else self.drafter,
            tree=None if self.tree == "none" else self.tree,
            **self._given("dtype", "implementation", "max_batch", "max_context", "prefill_chunk", "kv_tokens"),
        )
        encoded = [self._encode(engine, *item, params, options) for item in prompts.items()]

        if len(encoded) == 1 and not self.json:
            stream = engine.stream(encoded[0], params)
            for piece in stream:
                print(piece, end="", flush=True)
            print()
            completions = [stream.completion] if stream.completion else []
        else:
            # With one seed, repeated prompts would give copies rather than samples.
            seeds = [None if self.seed is None else (self.seed + index) % 2**64 for index in range(len(encoded))]
            completions = engine.generate(encoded, [dataclasses.replace(params, seed=seed) for seed in seeds])
            for completion in completions:
                print(json.dumps(dataclasses.asdict(completion)) if self.json else f"{completion.text}\n")
        print(_summary(completions, sampled=params.temperature > 0), file=sys.stderr)
        failures = [f"{place}{done.error}" for place, done in zip(prompts, completions, strict=True) if done.error]
        if failures:
            raise FloatingPointError("\n".join(failures))

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _read_prompts(self) -> dict[str, str | Conversation]:
        """Keyed by the words that start an error message about each."""
        if self.prompts is not None and not self.prompt:
            return {f"{self.prompts}, line {line}: ": prompt for line, prompt in read_prompts(self.prompts).items()}
        if self.prompt and self.prompts is None:
            return {"": self.prompt}
        raise ValueError("give either a non-empty prompt or --prompts FILE")

    def _read_template_options(self) -> dict[str, Any]:
        try:
            options = json.loads(self.template_options)
        except ValueError:
            options = None
        if not isinstance(options, dict):
            raise ValueError(f"--template-options must be a JSON object, not {self.template_options}")
        if options and self.raw:
            raise ValueError("--template-options has no effect with --raw")
        return options

    def _encode(
        self, engine: Engine, place: str, prompt: str | Conversation, params: SamplingParams, options: dict[str, Any]
    ) -> list[int]:
        try:
            if not isinstance(prompt, str) and self.raw:
                raise ValueError("messages need the chat template, so they cannot go with --raw")
            if isinstance(prompt, str) and not self.raw:
                prompt = [{"role": "user", "content": prompt}]
            ids = engine.encode(prompt, **options)
            check_prompt(ids, params.max_new_tokens, len(engine.target.embedding), engine.limits.max_context)
        except ValueError as error:
            raise ValueError(f"{place}{error}") from error
        return list(ids)


def _summary(completions: list[Completion], *, sampled: bool) -> str:
    tokens = sum(len(done.token_ids) for done in completions)
    rounds = [length for done in completions for length in done.accept_lengths]
    parts = [f"{tokens} tokens"]
    if rounds:
        start = min(done.first_token_seconds for done in completions if done.token_ids)
        end = max(done.first_token_seconds + done.decode_seconds for done in completions)
        parts += [f"{sum(rounds) / len(rounds):.2f} tokens a round", f"{sum(rounds) / (end - start):.1f} tokens/s"]
    parts.append(f"{max(done.compile_seconds for done in completions):.1f} s compiling")
    if sampled and len(completions) == 1:
        parts.append(f"seed {completions[0].seed}")
    return ", ".join(parts)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has told JAX where to."""
    if jax.config.jax_compilation_cache_dir is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "dflash-jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(arguments: Sequence[str] | None = None) -> int:
    command = tyro.extras.subcommand_cli_from_dict(
        {"generate": Generate}, prog="dflash-jax", args=arguments, config=(tyro.conf.FlagCreatePairsOff,)
    )
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would advise installing PyTorch.
    enable_compilation_cache()
    try:
        command.run()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python fails to flush it at exit.
        return 1
    except (ValueError, OSError, FloatingPointError, jax.errors.JaxRuntimeError) as error:
        print(f"dflash-jax: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
