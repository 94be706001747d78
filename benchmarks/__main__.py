"""Times dflash-jax beside its peers, each in a process of its own, and prints one table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks import workloads as w

GPU_SUITES = ["attention", "sampling", "rounds", "auto_tree", "startup", "long_context", "diagnosis", "capture"]
GPU_SUITES += ["training", "real", "fidelity", "throughput", "needles", "acceptance", "trained"]
GPU_SUITES += ["compression", "deepseek_v4", "grammar"]
# The files that each suite on a real model must be given.
NEEDS = dict.fromkeys(("real", "fidelity", "cpu"), ("drafter", "prompts"))
NEEDS |= {"needles": ("drafter",), "throughput": ("train_prompts",)}
NEEDS |= {"trained": ("drafter", "train_prompts", "prompts")}
# Suites with no peer, and the arguments of each of their processes.
CASES = {
    "auto_tree": [{}],
    "capture": [{}],
    "compression": [{}],
    "long_context": [{"chunk": chunk} for chunk in (*w.RESIDENT_CHUNKS, None)],
    "diagnosis": [{"planted": False}, {"planted": True}],
    "training": [{"index": index} for index in range(len(w.TRAINING))],
}


def run_worker(python, module, env=None, **arguments):
    command = [python, "-m", f"benchmarks.{module}", json.dumps(arguments)]
    env = os.environ | {"FLASHINFER_USE_CUDA_NORM": "1"} | (env or {})
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(json.loads(line) for line in output.splitlines() if line.startswith('["'))


def run_suite(suite, args):
    """Our figures and the peer's, each by label."""
    files = {"model": args.model, "prompts": args.prompts}
    if suite == "startup":
        ours = {}
        with tempfile.TemporaryDirectory() as folder:
            env = {"JAX_COMPILATION_CACHE_DIR": folder, "CUDA_CACHE_PATH": f"{folder}/cuda"}
            for cache in ("cold", "warm"):
                ours |= run_worker(sys.executable, suite, env, model=args.model, cache=cache, launched=time.time())
        return ours, {}
    if suite == "sampling":
        with tempfile.TemporaryDirectory() as folder:
            if path := args.prompts and f"{folder}/logits.npy":
                run_worker(sys.executable, "real_logits", path=path, **files)
            ours = run_worker(sys.executable, suite, real_logits=path)
            return ours, run_worker(args.peer_python, "peers.sampling", real_logits=path)
    if suite in CASES:
        runs = [run_worker(sys.executable, suite, **case) for case in CASES[suite]]
        return {label: value for run in runs for label, value in run.items()}, {}
    if suite == "throughput":
        return run_worker(sys.executable, suite, model=args.model, prompts=args.train_prompts), {}
    if suite == "trained":
        return run_worker(sys.executable, suite, drafter=args.drafter, train_prompts=args.train_prompts, **files), {}
    if suite in ("acceptance", "grammar"):
        return run_worker(sys.executable, suite, model=args.model), {}
    if suite == "needles":
        return run_worker(sys.executable, suite, model=args.model, drafter=args.drafter), {}
    if suite in ("real", "fidelity"):
        count = 100 if suite == "real" else 40
        return run_worker(sys.executable, suite, drafter=args.drafter, count=count, tokens=256, **files), {}
    if suite == "cpu":
        sizes = {"count": w.CPU_PROMPTS, "tokens": w.CPU_TOKENS, "only": ["plain", "n-gram", "DFlash", "DFlash, chain"]}
        ours = run_worker(sys.executable, "real", {"JAX_PLATFORMS": "cpu"}, drafter=args.drafter, **sizes, **files)
        return ours, run_worker(args.peer_python, "peers.cpu", **files)
    return run_worker(sys.executable, suite), run_worker(args.peer_python, f"peers.{suite}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"cpu, or any of {', '.join(GPU_SUITES)} (default: those)")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="for the suites on a real model",
    )
    parser.add_argument("--drafter", help="a DFlash drafter for the model")
    parser.add_argument("--prompts", help='JSON Lines with a "prompt" on each line')
    parser.add_argument("--train-prompts", help="thousands of others, for throughput and trained")
    parser.add_argument(
        "--peer-python", default=sys.executable, help="a Python with torch, FlashInfer and transformers"
    )
    args = parser.parse_args()

    def lacking(suite):
        return [f"--{name.replace('_', '-')}" for name in NEEDS.get(suite, ()) if not getattr(args, name)]

    suites = args.suites or [suite for suite in GPU_SUITES if not lacking(suite)]
    if unknown := set(suites) - {*GPU_SUITES, "cpu"}:
        parser.error(f"unknown suite: {', '.join(unknown)}")
    for suite in filter(lacking, suites):
        parser.error(f"{suite} needs {' and '.join(lacking(suite))}")

    print(f"{'':64}{'ours':>10}{'peer':>10}{'ours/peer':>11}")
    for suite in suites:
        ours, peer = run_suite(suite, args)
        for label, value in ours.items():
            beside = f"{peer[label]:10.2f}{value / peer[label]:11.2f}" if label in peer else ""
            print(f"{label:64}{value:10.2f}{beside}", flush=True)


if __name__ == "__main__":
    main()
