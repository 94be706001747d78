"""JSON schemas and regexes as token masks, through llguidance."""

import collections
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int32

from dflash_jax.engine.text import Tokenizer
from dflash_jax.sampling import SamplingParams, masks

# With no bound on whitespace, a model can spend its whole budget on it.
_JSON_WHITESPACE = r"[ \n\r\t]{1,20}"


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        try:
            import llguidance.hf
        except ImportError as error:
            raise ValueError("json_schema and regex need llguidance: install dflash-jax[grammar]") from error
        if not eos_token_ids:
            raise ValueError("json_schema and regex need the model's eos_token_id, to end the output with")
        self._matchers, self._eos = llguidance.LLMatcher, list(eos_token_ids)
        self._vocabulary = llguidance.hf.from_tokenizer(tokenizer.wrapped, max(vocab_size, tokenizer.size), self._eos)
        self._ended = masks.pack_ids([self._eos], vocab_size)[0]
        self._compile = functools.lru_cache(64)(self._compile_anew)

    def of(self, params: SamplingParams) -> "Grammar":
        return Grammar(self._compile(params.json_schema, params.regex), self._eos, self._ended)

    def _compile_anew(self, schema: Any, regex: str | None) -> Any:
        import llguidance

        if regex is None:
            rule = "%json " + json.dumps({"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}} | json.loads(schema))
        else:
            rule = f"/{llguidance.regex_to_lark(regex, 'd')}/"  # Or \d would match the digits of every script.
        # Forcing allows one spelling of a fixed text, which may be a special token or one that another setting bans.
        matcher = self._matchers(self._vocabulary, f'%llguidance {{"no_forcing": true}}\nstart: {rule}', log_level=0)
        matcher.compute_bitmask()  # Finds out a grammar that matches nothing.
        if matcher.is_error():
            raise ValueError(f"{'json_schema' if schema else 'regex'} cannot be used: {_cause(matcher)}")
        return matcher


class Grammar:
    """One request's parser. Between calls it has read committed tokens only."""

    def __init__(self, start: Any, eos: Sequence[int], ended: np.ndarray) -> None:
        self._start, self._eos, self._ended = start, eos, ended
        self._matcher: Any = None
        self._read = 0
        self.error: str | None = None

    def masks(self, output: list[int], tokens: list[int], parents: list[int]) -> Int32[np.ndarray, "nodes words"]:
        """What may follow each node of a draft that continues `output`: nothing, once its path breaks the grammar."""
        # Put back only at the end, so that an interrupt or a parser error leads to a fresh start.
        matcher, self._matcher = self._matcher, None
        if matcher is None:
            matcher, self._read = self._start.deep_copy(), 0
        matcher.consume_tokens(list(itertools.takewhile(lambda token: token not in self._eos, output[self._read :])))
        allowed, self.error = np.zeros((len(tokens), len(self._ended)), np.int32), None
        # As plain bytes, which are quicker than an array's to read and write one row at a time.
        rows, width, children = allowed.data.cast("B"), self._ended.nbytes, collections.defaultdict(list)
        for child in range(1, len(tokens)):
            children[parents[child]].append(child)

        def visit(node: int, ended: bool) -> None:
            bits = self._ended.tobytes() if ended else matcher.compute_bitmask()[:width]
            if matcher.is_error():
                self.error = _cause(matcher)
                return
            rows[node * width : (node + 1) * width] = bits
            for child in children[node]:
                if not bits[tokens[child] // 8] >> tokens[child] % 8 & 1:
                    continue
                if tokens[child] in self._eos:
                    visit(child, ended=True)
                else:
                    matcher.consume_token(tokens[child])
                    visit(child, ended=False)
                    matcher.rollback(1)

        # Only ignore_eos carries on past the end, and then nothing else may follow.
        visit(0, ended=bool(output) and output[-1] in self._eos)
        self._matcher, self._read = None if matcher.is_error() else matcher, len(output)
        return allowed


def _cause(matcher: Any) -> str:
    """Without the dump of the parser's state."""
    return matcher.get_error().partition("<state>")[0].strip()
