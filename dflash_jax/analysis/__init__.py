"""Measurements of a model and drafter on the user's own prompts."""

from dflash_jax.analysis.bench import bench
from dflash_jax.analysis.bench_report import BenchReport, Measurement
from dflash_jax.analysis.diagnosis import Comparison, Diagnosis, diagnose

__all__ = ["BenchReport", "Comparison", "Diagnosis", "Measurement", "bench", "diagnose"]
