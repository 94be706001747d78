"""The `dflash-jax` command."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import tyro

from dflash_jax.cli.bench import Bench
from dflash_jax.cli.capture import CaptureFolder
from dflash_jax.cli.generate import Generate
from dflash_jax.cli.train import Train

_COMMANDS: dict[str, Callable[..., Any]] = {
    "generate": Generate,
    "train": Train,
    "bench": Bench,
    "capture": CaptureFolder,
}


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has told JAX where to."""
    if jax.config.jax_compilation_cache_dir is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dflash-jax"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if not folder.exists() and sys.stderr.isatty():
            print(f"The first run waits for the compiler. Later ones load its programs from {folder}.", file=sys.stderr)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(arguments: Sequence[str] | None = None) -> int:
    command = tyro.extras.subcommand_cli_from_dict(
        _COMMANDS, prog="dflash-jax", args=arguments, config=(tyro.conf.FlagCreatePairsOff,)
    )
    try:
        if isinstance(command, Train):
            command.cluster.join()
        # GPU hosts tune a program together, so one that found it in a cache of its own would leave the others waiting.
        if not jax.distributed.is_initialized():
            enable_compilation_cache()
        command.run()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python fails to flush it at exit.
        return 1
    except (ValueError, OSError, RuntimeError, FloatingPointError) as error:
        print(f"dflash-jax: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        if interrupt.args:
            print(f"dflash-jax: {interrupt}", file=sys.stderr)
        return 130
    return 0
