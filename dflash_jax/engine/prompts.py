"""Prompts files: JSON Lines with `prompt` or `messages` on each line, or plain text with one prompt a line."""

import json
import re
from pathlib import Path

from dflash_jax import checks
from dflash_jax.engine.text import Conversation, check_conversation

# An array counts, to be refused rather than run line by line.
_JSON_START = re.compile(r'\{|\[\s*($|\{\s*")')


def read_prompts(path: Path) -> dict[int, str | Conversation]:
    """The prompts by line number. It is JSON Lines if it is so named, or if it starts as JSON does."""
    # Split as bytes, because text also breaks at characters that JSON allows inside a string.
    numbered = enumerate(path.expanduser().read_bytes().splitlines(), start=1)
    lines = {number: text for number, line in numbered if (text := _decode(line, f"{path}, line {number}"))}
    if not lines:
        raise ValueError(f"{path} holds no prompts")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not _JSON_START.match(lines[min(lines)]):
        return dict(lines)
    return {number: _parse(line, f"{path}, line {number}") for number, line in lines.items()}


def _decode(line: bytes, place: str) -> str:
    """Any line may start with a byte-order mark, if files were joined."""
    if b"\0" in line:
        raise ValueError(f"{place}: not UTF-8 text (it holds NUL bytes, as UTF-16 does)")
    try:
        return line.decode().lstrip("\N{BYTE ORDER MARK}").strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{place}: not UTF-8 text ({error})") from error


def _parse(line: str, place: str) -> str | Conversation:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        reason = f"{error.msg}, column {error.colno}"
        raise ValueError(f"{place}: not one JSON object ({reason}); JSON Lines has one on each line") from error
    match record:
        case {"prompt": str(prompt)} if record.get("messages") is None:
            return prompt
        case {"messages": list(messages)} if record.get("prompt") is None:
            with checks.about(f"{place}: "):
                check_conversation(messages)
            return messages
        case {"prompt": str(), "messages": list()}:
            raise ValueError(f'{place}: it has both "prompt" and "messages"; keep one')
    raise ValueError(f'{place}: expected either a "prompt" text or a "messages" list')
