import statistics
import tempfile
import time
from pathlib import Path

import jax


def median_seconds(program, *inputs):
    def sample():
        started = time.perf_counter()
        jax.block_until_ready([program(*inputs) for _ in range(10)])
        return (time.perf_counter() - started) / 10

    sample()
    return statistics.median(sample() for _ in range(7))


def device_seconds(program, *inputs):
    """The median time from a run's first kernel to its last, for kernels too short for the host to keep up with."""

    def sample():
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                jax.block_until_ready((_long_kernel(key), program(*inputs)))
            planes = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb")))).planes
        streams = [line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
        kernels = [(event.start_ns, event.start_ns + event.duration_ns) for line in streams for event in line.events]
        _, ready = max(kernels, key=lambda span: span[1] - span[0])
        return (max(end for _, end in kernels) - ready) / 1e9

    key = jax.random.key(0)
    jax.block_until_ready((_long_kernel(key), program(*inputs)))
    return statistics.median(sample() for _ in range(3))


def in_place(function, state, *inputs):
    """A program of no arguments that runs `function(state, *inputs)`, whose first result is the next state."""
    program = jax.jit(function, donate_argnums=0).lower(state, *inputs).compile()

    def run():
        nonlocal state
        state, *rest = program(state, *inputs)
        return state, rest

    return run


def noise(seed, *shape, dtype="bfloat16"):
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, dtype)


@jax.jit
def _long_kernel(key):
    """Keeps the device busy while the host queues what follows, and leaves the L2 cache alone."""
    return jax.random.normal(key, (2**15, 2**15)).max(axis=1)
