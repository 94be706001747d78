import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from dflash_jax import cli
from dflash_jax.engine.prompts import read_prompts

MESSAGES = [{"role": "user", "content": "b"}]


@pytest.fixture
def generate(chat_model, capsys, monkeypatch):
    monkeypatch.setattr(cli, "enable_compilation_cache", lambda: None)

    def run(*arguments):
        code = cli.main(["generate", "--model", str(chat_model), "--max-new-tokens", "9", *map(str, arguments)])
        return code, *capsys.readouterr()

    return run


def test_the_command_prints_text_and_speed_and_keeps_its_programs(chat_model, tmp_path):
    command = [sys.executable, "-m", "dflash_jax.cli", "generate", "hi", "--model", chat_model, "--max-new-tokens", "9"]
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


def test_temperature_replaces_the_models_sampling_but_not_its_length(chat_model, tmp_path, capsys):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 20, "max_new_tokens": 3}')
    with pytest.raises(ValueError, match="top_k"):
        cli.Generate("a", model=str(folder)).run()
    cli.Generate("a", model=str(folder), temperature=0, json=True).run()
    assert len(json.loads(capsys.readouterr().out)["token_ids"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a non-empty prompt or --prompts"),
        ([""], "empty"),
        (["a" * 200], "max_context=128"),
        (["a", "--temperature", -1], "temperature"),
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
