import statistics
import time

import jax


def median_seconds(program, *inputs):
    def sample():
        started = time.perf_counter()
        jax.block_until_ready([program(*inputs) for _ in range(10)])
        return (time.perf_counter() - started) / 10

    sample()
    return statistics.median(sample() for _ in range(7))
