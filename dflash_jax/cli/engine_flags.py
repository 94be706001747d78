"""The flags that choose a model and a drafter, and size their engine."""

import dataclasses
from typing import Any, Literal

from dflash_jax.cli.cluster_flags import ClusterFlags
from dflash_jax.sampling import CoinRule, accept_equal


@dataclasses.dataclass(frozen=True)
class EngineFlags:
    """The model, its drafter and their limits."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub id or folder."""
    drafter: str = "auto"
    """A DFlash hub id or folder, "ngram", "mtp" or "none". "auto" is the bundled drafter if it fits, else n-gram."""
    tree: int | Literal["auto", "none"] | None = "auto"
    """Nodes to verify in a round. "auto" chooses round by round, and "none" takes the drafter's own chain."""
    accept_rule: Literal["equal", "coin"] = "equal"
    """The default keeps a seed's text, and the coin rule only its distribution."""
    threshold_single: float = 1.0
    """The coin rule accepts any draft this likely. Lossy below 1."""
    threshold_acc: float = 1.0
    """The coin rule divides a draft's probability by this. Lossy below 1."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """Default: bfloat16 on a GPU, float32 on a CPU."""
    quantize: Literal["int8"] | None = None
    """Keep the target's weights in 8 bits. Lossy: it changes the text."""
    pack: bool = False
    """Keep the target's bfloat16 weights in 12 bits, exactly. Faster for one prompt at a time, slower for batches."""
    implementation: Literal["triton", "xla"] | None = None
    """Default: the Triton kernels on a GPU, XLA on a CPU."""
    devices: int | None = None
    """Divide each layer among this many devices."""
    max_context: int | None = None
    """The most tokens in a prompt and its output together."""
    prefill_chunk: int | None = None
    """Prompt tokens in one pass."""
    kv_tokens: int | None = None
    """The capacity of the device's KV pool."""
    page_size: int | None = None
    """Tokens in a page of that pool."""
    prefix_cache: bool = True
    """Turns off the reuse of KV from an earlier prompt that starts alike. DeepSeek-V4 has none."""
    offload: bool = False
    """Move a request that outgrows the device's pool to one in host memory."""
    host_tokens: int | None = None
    """The capacity of that pool."""
    offload_block: int | None = None
    """Tokens of a layer that cross to the device at once."""

    @property
    def coin_rule(self) -> CoinRule:
        return CoinRule(self.threshold_single, self.threshold_acc)

    @property
    def lossy(self) -> bool:
        return self.coin_rule.lossy or self.quantize is not None

    def options(self) -> dict[str, Any]:
        """For `Engine.from_pretrained`."""
        if self.coin_rule.lossy and self.accept_rule != "coin":
            raise ValueError("--threshold-single and --threshold-acc need --accept-rule coin")
        optional: tuple[str, ...] = "dtype", "quantize", "implementation", "max_context", "prefill_chunk", "kv_tokens"
        optional += "page_size", "offload", "host_tokens", "offload_block"
        return {
            "drafter": None if self.drafter.lower() == "none" else self.drafter,
            "tree": None if self.tree == "none" else self.tree,
            "pack": self.pack,
            "mesh": ClusterFlags(self.devices).mesh(),
            "prefix_cache": None if self.prefix_cache else False,
            "accept_rule": self.coin_rule if self.accept_rule == "coin" else accept_equal,
            **{name: getattr(self, name) for name in optional if getattr(self, name) is not None},
        }
