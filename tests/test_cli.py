import functools
import json
import math
import os
import re
import shlex
import subprocess
import sys

import pytest

import dflash_jax as dj
from dflash_jax import cli
from dflash_jax.cli.sampling_flags import SamplingFlags
from dflash_jax.engine.prompts import read_prompts

pytestmark = pytest.mark.usefixtures("one_shape")

MESSAGES = [{"role": "user", "content": "b"}]


@pytest.fixture
def command(chat_model, capsys, monkeypatch):
    monkeypatch.setattr(cli, "enable_compilation_cache", lambda: None)

    def run(name, *arguments):
        code = cli.main([name, "--model", str(chat_model), "--max-new-tokens", "9", *map(str, arguments)])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def generate(command):
    return functools.partial(command, "generate")


def test_the_command_prints_text_and_speed_and_keeps_its_programs(chat_model, tmp_path):
    command = [sys.executable, "-m", "dflash_jax.cli", "generate", "hi", "--model", chat_model, "--max-new-tokens", "9"]
    command += ["--tree", "none"]
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    result = subprocess.run(command, env=env | {"XDG_CACHE_HOME": str(tmp_path)}, capture_output=True, check=True)
    assert result.stdout.strip()
    assert re.search(rb"9 tokens, [\d.]+ tokens a round, [\d.]+ tokens/s", result.stderr)
    assert list((tmp_path / "dflash-jax").glob("jit_rounds*"))


def test_a_prompts_file_gives_one_completion_a_line(generate, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(f'{{"prompt": "b"}}\n{json.dumps({"messages": MESSAGES})}\n')
    code, out, _ = generate("--prompts", path, "--json", "--temperature", 1, "--seed", 5, "--dtype", "float32")
    first, second = map(json.loads, out.splitlines())
    assert (code, first["seed"], second["seed"]) == (0, 5, 6)
    raw = "<|turn|>user:b<|end|><|turn|>assistant:"
    _, text, _ = generate(raw, "--raw", "--temperature", 1, "--seed", 6, "--drafter", "none", "--dtype", "float32")
    assert text == second["text"] + "\n"


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({"do_sample": True, "top_k": 20, "max_new_tokens": 3}, {"top_p": 0.5}, {"top_k": 20, "max_new_tokens": 3}),
        ({"repetition_penalty": 2}, {"stop": ("a",)}, {"temperature": 0, "repetition_penalty": 2}),
        ({}, {"min_p": 0.1}, {"temperature": 1}),
        ({"min_new_tokens": 300}, {"max_new_tokens": 400}, {"temperature": 0, "min_new_tokens": 300}),
    ],
)
def test_each_flag_overrides_one_of_the_models_settings(config, flags, expected):
    assert SamplingFlags(**flags).over(config) == dj.SamplingParams(**flags, **expected)


def test_the_models_settings_can_be_ignored():
    config = {"num_beams": 4, "max_new_tokens": 3}
    with pytest.raises(ValueError, match=r"num_beams.*--no-model-defaults"):
        SamplingFlags().over(config)
    assert SamplingFlags(no_model_defaults=True).over(config) == dj.SamplingParams()


def test_every_setting_has_a_flag_that_reaches_the_engine(generate, chat_model):
    params = dj.SamplingParams(
        **{"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "min_keep": 2, "seed": 3, "logprobs": True},
        **{"repetition_penalty": 1.3, "penalize_prompt": False, "frequency_penalty": 0.2, "presence_penalty": -0.3},
        **{"window_penalty": 1.2, "penalty_window": 3, "logit_bias": {70: 2, 71: -math.inf}, "guidance_scale": 2},
        **{"allowed_ranges": [(0, 80), (85, 258)], "regex": "[a-z ]+", "stop": ["zz", "q q"], "stop_token_ids": [65]},
        **{"ignore_eos": True, "min_new_tokens": 5, "max_new_tokens": 9},
    )
    flags = (
        "--temperature 0.8 --top-k 40 --top-p 0.9 --min-p 0.01 --min-keep 2 --seed 3 --logprobs --guidance-scale 2 "
        "--repetition-penalty 1.3 --no-penalize-prompt --frequency-penalty 0.2 --presence-penalty -0.3 "
        """--window-penalty 1.2 --penalty-window 3 --logit-bias '{"70": 2, "71": -Infinity}' --regex '[a-z ]+' """
        "--allowed-ranges 0 80 85 258 --stop zz 'q q' --stop-token-ids 65 --ignore-eos --min-new-tokens 5 "
        "--negative-prompt no --raw --json --dtype float32"
    )
    printed = json.loads(generate("yes", *shlex.split(flags))[1])
    [out] = dj.Engine.from_pretrained(chat_model, dtype="float32").generate(["yes"], params, negative_prompts=["no"])
    assert (printed["token_ids"], printed["logprobs"]) == (out.token_ids, pytest.approx(out.logprobs))
    names = {name.removeprefix("no_") for name in vars(SamplingFlags())}
    assert names == {*vars(params), "model_defaults"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "schema.json").write_bytes('{\r\n"const": "é"}\r\n'.encode(encoding))
    assert json.loads(SamplingFlags(json_schema=str(tmp_path / "schema.json")).over({}).json_schema) == {"const": "é"}


def test_a_lossy_rule_says_so(generate):
    assert generate("a", "--accept-rule", "coin", "--threshold-acc", 0.5)[2].endswith(", lossy\n")


def test_8_bit_weights_say_that_they_are_lossy(command):
    arguments = "a", "--quantize", "int8", "--tree", "none", "--kv-tokens", 128
    assert command("generate", *arguments)[2].endswith(", lossy\n")
    assert "lossy (int8" in command("bench", *arguments)[1]


def test_bench_prints_json_for_the_first_prompts_of_a_file(command, tmp_path):
    (path := tmp_path / "prompts.txt").write_text(f"a\nb\n{'c' * 200}\n")
    flags = "--limit 2 --batch 2 --json --ignore-eos --temperature 1 --seed 5 --dtype float32 --tree none"
    code, out, _ = command("bench", "--prompts", path, *flags.split())
    report = json.loads(out)
    assert (code, report["prompts"], report["batch"], report["seed"], report["lossy"]) == (0, 2, 2, 5, [])
    found = [(each["name"], each["tokens"], each["same_as_plain"]) for each in report["decoders"]]
    assert found == [("plain", 18, 2), ("n-gram", 18, 2)]


def test_bench_prints_a_table_that_names_a_lossy_rule(command):
    code, out, _ = command("bench", "a", "--accept-rule", "coin", "--threshold-acc", 0.5, "--tree", "none")
    assert code == 0
    assert re.match(r"1 prompt, batch 1, .*greedy, lossy \(the coin rule's thresholds\)\n\n +plain +n-gram\n", out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a non-empty prompt or --prompts"),
        (["a", "--batch", 0], "--batch"),
        (["a", "--limit", 0], "--limit"),
        (["a", "--logprobs"], "--logprobs"),
        (["a", "--max-new-tokens", 1], "at least 2"),
        (["--prompts", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bench_errors_are_one_line(command, arguments, message):
    code, out, err = command("bench", *arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a non-empty prompt or --prompts"),
        ([""], "empty"),
        (["a" * 200], "max_context=128"),
        (["a", "--temperature", -1], "temperature"),
        (["a", "--guidance-scale", 2], "--negative-prompt"),
        (["a", "--negative-prompt", "b"], "--guidance-scale"),
        (["a", "--threshold-acc", 0.5], "--accept-rule coin"),
        (["a", "--logit-bias", "[1]"], "--logit-bias must be a JSON object"),
        (["a", "--json-schema", "missing.json"], "missing.json"),
        (["a", "--logprobs"], "needs --json"),
        (["a", "--tree", 0], "tree"),
        (["a", "--template-options", "thinking"], "JSON object"),
        (["None", "--tree", "None", "--template-options", '{"prompt": 1}'], "no option 'prompt'"),
        (["a", "--model", "./no/such/folder"], "./no/such/folder is not a folder"),
        (["a", "--drafter", "./no/such/drafter"], "./no/such/drafter is not a folder"),
        (["--prompts", "missing.jsonl"], "missing.jsonl"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_are_one_line(generate, arguments, message):
    code, out, err = generate(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
def test_json_lines_as_windows_saves_them(tmp_path, name):
    text = f'\r\n{{"prompt": "日本\u2028語", "answer": 4}}\r\n \r\n{json.dumps({"messages": MESSAGES})}'
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    assert read_prompts(tmp_path / name) == {2: "日本\u2028語", 4: MESSAGES}


def test_plain_text(tmp_path):
    (tmp_path / "prompts.txt").write_bytes("où?\r\n\r\n{b}\r\n".encode("utf-8-sig"))
    assert read_prompts(tmp_path / "prompts.txt") == {1: "où?", 3: "{b}"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n{"prompt": ', "line 2: not one JSON object"),
        (b'{"prompt": "a"}\n\n{"question": "b"}', "line 3: expected"),
        ('{"prompt": "é"}'.encode("utf-16"), "not UTF-8"),
        (b'{"messages": [1, 2]}', "line 1: a message must have a role"),
        (b"\n", "no prompts"),
    ],
)
def test_a_bad_prompts_file_is_named(tmp_path, content, message):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "prompts.jsonl")
