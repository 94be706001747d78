"""Prompts files as people save them."""

import json

import pytest

from dflash_jax import cli
from dflash_jax.engine.prompts import read_prompts

pytestmark = pytest.mark.usefixtures("one_shape")

TEXTS = ["Où est-ce ?", "空は\u2028青い", "Привет 🙂", "ما هذا؟"]
LINES = {"prompts.txt": TEXTS, "prompts.jsonl": [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS]}
SAVED = {
    "clean": lambda lines: "\n".join(lines) + "\n",
    "byte-order mark": lambda lines: "\ufeff" + "\n".join(lines),
    "joined files with marks": lambda lines: "".join(f"\ufeff{line}\n" for line in lines),
    "two marks": lambda lines: "\ufeff\ufeff" + "\n".join(lines),
    "CRLF": lambda lines: "\r\n".join(lines) + "\r\n",
    "CR": lambda lines: "\r".join(lines),
    "blank lines": lambda lines: "\n" + "\n \t\n\n".join(lines) + "\n\n",
    "all at once": lambda lines: "\ufeff\r\n" + " \r\n\r\n".join(lines),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", LINES)
def test_each_form_holds_the_same_prompts(tmp_path, name, form):
    (tmp_path / name).write_bytes(SAVED[form](LINES[name]).encode())
    assert list(read_prompts(tmp_path / name).values()) == TEXTS


def test_a_table_with_both_columns_leaves_one_null(tmp_path):
    messages = [{"role": "user", "content": "b"}]
    rows = {"prompt": "a", "messages": None}, {"prompt": None, "messages": messages}
    (tmp_path / "table.ndjson").write_text("\n".join(map(json.dumps, rows)))
    assert read_prompts(tmp_path / "table.ndjson") == {1: "a", 2: messages}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_not_taken_for_plain_text(tmp_path, indent):
    (tmp_path / "prompts.txt").write_text(json.dumps([{"prompt": "a"}], indent=indent))
    with pytest.raises(ValueError, match="line 1"):
        read_prompts(tmp_path / "prompts.txt")
    (tmp_path / "prompts.txt").write_text("[INST] a")
    assert read_prompts(tmp_path / "prompts.txt") == {1: "[INST] a"}


def test_the_command_answers_a_messy_file_as_a_clean_one(chat_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cli, "enable_compilation_cache", lambda: None)

    def answers(name, form):
        (tmp_path / name).write_bytes(SAVED[form](LINES[name][1:3]).encode())
        flags = "--max-new-tokens", "9", "--json", "--temperature", "1", "--seed", "5", "--dtype", "float32"
        assert cli.main(["generate", "--model", str(chat_model), "--prompts", str(tmp_path / name), *flags]) == 0
        return [json.loads(line)["token_ids"] for line in capsys.readouterr().out.splitlines()]

    clean = answers("prompts.txt", "clean")
    assert len(clean) == 2
    assert answers("prompts.jsonl", "all at once") == clean


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "b",}', "not one JSON object"),
        (b"[", "not one JSON object .* one on each line"),
        (b'{"prompt": null}', "expected either"),
        (b'{"prompt": "b", "messages": []}', "it has both"),
        (b'{"messages": []}', "a conversation must be"),
        ('{"prompt": "é"}'.encode("cp1252"), "not UTF-8"),
        ('{"prompt": "b"}'.encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_malformed_line_is_named_by_number(tmp_path, ending, line, message):
    (tmp_path / "prompts.jsonl").write_bytes(ending.join([b'\xef\xbb\xbf{"prompt": "a"}', b"", line]))
    with pytest.raises(ValueError, match=f"prompts.jsonl, line 3: {message}"):
        read_prompts(tmp_path / "prompts.jsonl")
