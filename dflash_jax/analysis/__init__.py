"""Measurements of a model and drafter on the user's own prompts."""

from dflash_jax.analysis.bench import bench
from dflash_jax.analysis.bench_report import BenchReport, Measurement

__all__ = ["BenchReport", "Measurement", "bench"]
