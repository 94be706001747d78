"""Times dflash-jax beside its peers. Run `python -m benchmarks --help`."""
