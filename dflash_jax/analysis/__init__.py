"""Measurements and pictures of a model, a drafter and an accept rule, on the user's own prompts."""

from dflash_jax.analysis.bench import bench
from dflash_jax.analysis.bench_report import BenchReport, Measurement
from dflash_jax.analysis.diagnosis import Comparison, Diagnosis, diagnose
from dflash_jax.analysis.differences import Difference
from dflash_jax.analysis.distribution import DistributionTest
from dflash_jax.analysis.lossless import LosslessReport, check_lossless
from dflash_jax.analysis.plots import plot_acceptance, plot_training, plot_tree
from dflash_jax.analysis.tracing import Trace, trace

__all__ = [
    "BenchReport",
    "Comparison",
    "Diagnosis",
    "Difference",
    "DistributionTest",
    "LosslessReport",
    "Measurement",
    "Trace",
    "bench",
    "check_lossless",
    "diagnose",
    "plot_acceptance",
    "plot_training",
    "plot_tree",
    "trace",
]
