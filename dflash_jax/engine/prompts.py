"""Prompts files: JSON Lines with `prompt` or `messages` on each line, or plain text with one prompt a line."""

import json
from pathlib import Path

from dflash_jax import checks
from dflash_jax.engine.text import Conversation, check_conversation


def read_prompts(path: Path) -> dict[int, str | Conversation]:
    """The prompts by line number. It is JSON Lines if named `.jsonl` or `.json`, or if it starts with `{`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes")
    # Not splitlines, which also breaks at characters that JSON allows inside a string.
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    if not lines:
        raise ValueError(f"{path} holds no prompts")
    if path.suffix.lower() not in (".jsonl", ".json") and not text.lstrip().startswith("{"):
        return dict(lines)
    return {number: _parse(line, f"{path}, line {number}") for number, line in lines.items()}


def _parse(line: str, place: str) -> str | Conversation:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: not one JSON object ({error.msg}, column {error.colno})") from error
    match record:
        case {"prompt": str(prompt)} if "messages" not in record:
            return prompt
        case {"messages": list(messages)} if "prompt" not in record:
            with checks.about(f"{place}: "):
                check_conversation(messages)
            return messages
    raise ValueError(f'{place}: expected either a "prompt" text or a "messages" list')
