"""`dflash-jax generate`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any, Literal

import tyro

from dflash_jax import checks
from dflash_jax.cli.sampling_flags import SamplingFlags, json_object
from dflash_jax.engine import Completion, Engine
from dflash_jax.engine.prompts import read_prompts
from dflash_jax.engine.text import Conversation
from dflash_jax.models.checkpoint import Checkpoint
from dflash_jax.sampling import AcceptRule, CoinRule, SamplingParams, accept_equal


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
    sampling: tyro.conf.OmitArgPrefixes[SamplingFlags] = dataclasses.field(default_factory=SamplingFlags)
    negative_prompt: str | None = None
    """What --guidance-scale steers every prompt away from."""
    accept_rule: Literal["equal", "coin"] = "equal"
    """The default keeps a seed's text, and the coin rule only its distribution."""
    threshold_single: float = 1.0
    """The coin rule accepts any draft this likely. Lossy below 1."""
    threshold_acc: float = 1.0
    """The coin rule divides a draft's probability by this. Lossy below 1."""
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
        prompts, options, rule = self._read_prompts(), self._read_template_options(), self._read_accept_rule()
        checkpoint = Checkpoint(self.model)
        params = self.sampling.over(checkpoint.generation_config())
        if (self.negative_prompt is None) != (params.guidance_scale == 1):
            raise ValueError("--negative-prompt and a --guidance-scale other than 1 go together")
        if params.logprobs and not self.json:
            raise ValueError("--logprobs needs --json")
        engine = Engine.from_pretrained(
            checkpoint,
            drafter=None if self.drafter.lower() == "none" else self.drafter,
            tree=None if self.tree == "none" else self.tree,
            accept_rule=rule,
            **self._given("dtype", "implementation", "max_batch", "max_context", "prefill_chunk", "kv_tokens"),
        )
        encoded = [self._encode(engine, *item, params, options) for item in prompts.items()]
        negative = None
        if self.negative_prompt is not None:
            negative = self._encode(engine, "--negative-prompt: ", self.negative_prompt, params, options)

        if len(encoded) == 1 and not self.json:
            stream = engine.stream(encoded[0], params, negative_prompt=negative)
            try:
                for piece in stream:
                    print(piece, end="", flush=True)
            finally:
                print()
            completions = [stream.completion] if stream.completion else []
        else:
            # With one seed, repeated prompts would give copies rather than samples.
            seeds = [None if params.seed is None else (params.seed + index) % 2**64 for index in range(len(encoded))]
            each = [dataclasses.replace(params, seed=seed) for seed in seeds]
            completions = engine.generate(encoded, each, negative_prompts=[negative] * len(encoded))
            for completion in completions:
                print(json.dumps(dataclasses.asdict(completion)) if self.json else f"{completion.text}\n")
        warning = ", lossy" if isinstance(rule, CoinRule) and rule.lossy else ""
        print(_summary(completions, sampled=not params.greedy) + warning, file=sys.stderr)
        failures = [f"{place}{done.error}" for place, done in zip(prompts, completions, strict=True) if done.error]
        if failures:
            raise RuntimeError("\n".join(failures))

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _read_prompts(self) -> dict[str, str | Conversation]:
        """Keyed by the words that start an error message about each."""
        if self.prompts is not None and not self.prompt:
            return {f"{self.prompts}, line {line}: ": prompt for line, prompt in read_prompts(self.prompts).items()}
        if self.prompt and self.prompts is None:
            return {"": self.prompt}
        raise ValueError(
            "give either a non-empty prompt or --prompts FILE; a flag that takes a list goes after the prompt"
        )

    def _read_template_options(self) -> dict[str, Any]:
        options = json_object("--template-options", self.template_options)
        if options and self.raw:
            raise ValueError("--template-options has no effect with --raw")
        return options

    def _read_accept_rule(self) -> AcceptRule:
        coin = CoinRule(self.threshold_single, self.threshold_acc)
        if coin.lossy and self.accept_rule != "coin":
            raise ValueError("--threshold-single and --threshold-acc need --accept-rule coin")
        return coin if self.accept_rule == "coin" else accept_equal

    def _encode(
        self, engine: Engine, place: str, prompt: str | Conversation, params: SamplingParams, options: dict[str, Any]
    ) -> list[int]:
        with checks.about(place):
            if not isinstance(prompt, str) and self.raw:
                raise ValueError("messages need the chat template, so they cannot go with --raw")
            if isinstance(prompt, str) and not self.raw:
                prompt = [{"role": "user", "content": prompt}]
            ids = engine.encode(prompt, **options)
            checks.prompt(ids, params.max_new_tokens, len(engine.target.embedding), engine.limits.max_context)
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
