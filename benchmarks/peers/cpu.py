"""Plain greedy decoding in transformers, in float32."""

import json
import time
from pathlib import Path

import torch
import transformers

from benchmarks import workloads as w


class Clock(transformers.StoppingCriteria):
    """Notes when each token arrives."""

    def __init__(self):
        self.times = []

    def __call__(self, input_ids, scores, **_):
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def measure(model, prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    lines = Path(prompts).read_text(encoding="utf-8").splitlines()[: w.CPU_PROMPTS]
    runs = []
    for line in [lines[0], *lines]:  # The first run warms up.
        messages, clock = [{"role": "user", "content": json.loads(line)["prompt"]}], Clock()
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        started = time.perf_counter()
        network.generate(**inputs, max_new_tokens=w.CPU_TOKENS, do_sample=False, stopping_criteria=[clock])
        runs.append((len(clock.times), clock.times[-1] - clock.times[0], time.perf_counter() - started))
    tokens, decoding, whole = (sum(column) for column in zip(*runs[1:], strict=True))
    w.report("plain, decode (tokens/s)", (tokens - len(lines)) / decoding)
    w.report("plain, whole calls (tokens/s)", tokens / whole)


if __name__ == "__main__":
    w.work(measure)
