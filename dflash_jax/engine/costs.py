"""A model of what a round costs. It reads no clock, so the choices made from it repeat."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from dflash_jax.attention import PAGE_SIZE
from dflash_jax.decoding import Caches
from dflash_jax.drafters import Drafter
from dflash_jax.models import Target, mesh_of
from dflash_jax.models.deepseek.experts import Experts
from dflash_jax.sharding import device_count
from pallas_kernels import Int8, Packed
from pallas_kernels.backend import on_gpu


class Device(NamedTuple):
    bytes_per_second: float
    bus_bytes_per_second: float  # From the host's memory.
    one_row_speedup: float  # A single row's product skips the repacking of its weights.
    flops: dict[str, float]
    layer_seconds: float  # Launches and their ramps.
    row_seconds: float  # For each row of each layer, besides its products.
    # The host's time for a dispatch, for each of its arrays, while the device could be working.
    dispatch_seconds: float
    array_seconds: float
    sequence_seconds: float  # And for each sequence's results.
    draft_seconds: float = 0.0  # The launches around a drafter's layers, for its context and its head.
    node_seconds: float = 0.0  # For each node that its tree grows by.

    def times(self, count: int) -> "Device":
        """Devices that divide each layer among them."""
        flops = {dtype: rate * count for dtype, rate in self.flops.items()}
        return self._replace(bytes_per_second=self.bytes_per_second * count, flops=flops)


# Fitted to an H100 and to two EPYC cores. The choices depend on the ratios, which like devices share.
GPU = Device(
    3.0e12, 46e9, 1.0, {"bfloat16": 800e12, "float32": 30e12}, 19e-6, 30e-9, 1.2e-3, 4.5e-6, 15e-6, 57e-6, 0.95e-6
)
CPU = Device(27e9, 27e9, 1.3, {"bfloat16": 135e9, "float32": 135e9}, 60e-6, 1e-6, 0, 0, 0)

# A block drafter runs no more rows than this, however large its tree.
_DRAFTER_ROWS = 16
# Attention reads the KV once for about this many nodes, and again, mostly from cache, for each as many more.
_NODES_PER_SWEEP = 16
# With more rows a layer takes more launches.
_FUSED_ROWS = 64
# The rounds that follow a stop in its dispatch are wasted.
_LONGEST_BURST = 5


class Model(NamedTuple):
    weights: float
    weight_bytes: float
    layers: float
    kv_bytes: float  # For each token of context.
    routed: float = 0.0  # The share of the weights that are routed experts',
    chosen: float = 0.0  # and the share of those that one row uses.

    def used(self, rows: int) -> float:
        """The share of the weights that any of that many rows needs."""
        return 1 - self.routed * (1 - self.chosen) ** rows


@dataclasses.dataclass(frozen=True)
class Costs:
    device: Device
    dtype: str
    target: Model
    drafter: Model
    arrays: int
    offloaded: bool = False
    stepwise: bool = False

    @classmethod
    def of(cls, target: Target, drafter: Drafter, page_size: int = PAGE_SIZE) -> Self:
        pools = jax.eval_shape(lambda: Caches.empty(target, drafter, 1, page_size, slots=0))
        (_, target_kv), (_, drafter_kv) = _count(pools.target) / page_size, _count(pools.drafter) / page_size
        head = getattr(target, "head", target.embedding)
        # An embedding is only looked up, unless it is the head too.
        verifying = _count(target) - _count(target.embedding) * (head is not target.embedding)
        drafting = _count(multiplied := drafter.multiplied_weights(target))
        drafter_layers = max(target.layer_count * drafter_kv / max(target_kv, 1), drafter.stepwise)
        return cls(
            GPU.times(device_count(mesh_of(target))) if on_gpu() else CPU,
            "bfloat16" if target.embedding.dtype == jnp.bfloat16 else "float32",
            Model(verifying[0], verifying[1], target.layer_count, target_kv, *_routing(target, verifying[0])),
            Model(drafting[0], drafting[1], drafter_layers, drafter_kv, *_routing(multiplied, drafting[0])),
            len(jax.tree.leaves((target, drafter))),
            stepwise=drafter.stepwise,
        )

    def round_seconds(self, sequences: int, nodes: int, context: int) -> float:
        """`context` is the sum of the sequences' lengths."""
        passes, rows = (nodes - 1, 1) if self.stepwise else (nodes > 1, min(nodes, _DRAFTER_ROWS))
        drafting = self._pass_seconds(self.drafter, sequences, rows, context)
        if self.drafter.layers:
            drafting += self.device.draft_seconds + self.device.node_seconds * (1 if self.stepwise else nodes)
        return self._pass_seconds(self.target, sequences, nodes, context) + passes * drafting

    def burst(self, sequences: int, nodes: int) -> int:
        """Rounds in one dispatch: enough that the device does not wait for the host."""
        host_seconds = self._dispatch_seconds + (sequences - 1) * self.device.sequence_seconds
        return min(max(math.ceil(host_seconds / self.round_seconds(sequences, nodes, 0)), 1), _LONGEST_BURST)

    def worth_halving(self, sequences: int) -> bool:
        """Whether the target's pass outlasts the two dispatches that would let the host work during it."""
        overlaps = self.device.dispatch_seconds > 0 and not self.offloaded  # Otherwise the pass takes up the host.
        return overlaps and self._pass_seconds(self.target, sequences, 1, 0) > 2 * self.device.dispatch_seconds

    def prefill_seconds(self, sequences: int, chunk: int) -> float:
        return self._dispatch_seconds + self._pass_seconds(self.target, sequences, chunk, 0)

    @property
    def _dispatch_seconds(self) -> float:
        return self.device.dispatch_seconds + self.arrays * self.device.array_seconds

    def _pass_seconds(self, model: Model, sequences: int, nodes: int, context: int) -> float:
        device, rows = self.device, sequences * nodes
        bytes_per_second = device.bytes_per_second * (device.one_row_speedup if rows == 1 else 1)
        reading = model.weight_bytes * model.used(rows) / bytes_per_second
        multiplying = 2 * model.weights * model.used(1) * rows / device.flops[self.dtype]
        products = (reading**1.5 + multiplying**1.5) ** (1 / 1.5)  # They overlap, but not wholly.
        sweeps = (1 + math.ceil(nodes / _NODES_PER_SWEEP)) / 2
        attention = context * model.kv_bytes * sweeps / device.bytes_per_second
        attention += context * model.kv_bytes / device.bus_bytes_per_second * self.offloaded
        launching = device.layer_seconds * (1 if rows <= _FUSED_ROWS else 1.4)
        return products + attention + model.layers * (launching + rows * device.row_seconds)


def _routing(tree: Any, weights: float) -> tuple[float, float]:
    """`Model.routed` and `Model.chosen`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Experts))
    if not (mixtures := [node for node in nodes if isinstance(node, Experts)]):
        return 0.0, 0.0
    return sum(each.routed_weights for each in mixtures) / weights, mixtures[0].top / len(mixtures[0].router)


def _count(tree: Any) -> np.ndarray:
    """The numbers in a model or pool, leaving out token ids and the like, and their bytes."""
    total = np.zeros(2)
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Int8 | Packed)):
        if isinstance(leaf, Int8 | Packed):
            # Unpacking a weight slows its product about as much as a second weight would.
            total += 2 * math.prod(leaf.shape), 2 * leaf.words.size
        elif hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating):
            total += leaf.size, leaf.size * leaf.dtype.itemsize
    return total
