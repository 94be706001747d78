"""How a completion splits its text by round, shows itself and travels."""

import copy
import dataclasses
import html.parser
import itertools
import pickle

import numpy as np
import pytest
import tokenizers
import transformers

import dflash_jax as dj
from dflash_jax.engine import Request
from dflash_jax.engine.text import Tokenizer
from dflash_jax.engine.transcript import Transcript
from dflash_jax.sampling import Status


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    """A token for each byte."""
    return Tokenizer.load(chat_model)


def ids_of(tokenizer, text):
    return tokenizer.wrapped.encode(text, add_special_tokens=False)


def complete(tokenizer, ids, rounds, status=Status.LENGTH, **settings):
    prompt, params = np.array([1]), dj.SamplingParams(seed=0, **settings)
    request = Request(prompt, params, transcript=tokenizer and Transcript(tokenizer, prompt, params.stop))
    request.record(ids[:1], [], [1], Status.RUNNING)
    request.record(ids[1:], [], rounds, status)
    return request.completion()


class Page(html.parser.HTMLParser):
    """The tags, and each span's attributes and text."""

    def __init__(self, completion):
        super().__init__()
        self.tags, self.attributes, self.texts, self._inside = set(), [], [], False
        self.feed(completion._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "span":
            self._inside = True
            self.attributes.append(dict(attributes))
            self.texts.append("")

    def handle_endtag(self, tag):
        self._inside = False

    def handle_data(self, data):
        if self._inside:
            self.texts[-1] += data


def test_a_character_belongs_to_the_round_that_completes_it(tokenizer):
    out = complete(tokenizer, ids_of(tokenizer, "é😀 a€"), [2, 1, 4, 3])
    assert out.pieces == ["", "é", "", "😀 a", "€"]


def test_pieces_join_to_the_text_whatever_the_bytes(tokenizer):
    random = np.random.default_rng(0)
    for _ in range(100):
        rounds = random.integers(1, 5, 8).tolist()
        out = complete(tokenizer, random.integers(258, size=1 + sum(rounds)).tolist(), rounds)
        assert ("".join(out.pieces), len(out.pieces)) == (out.text, 9)


def test_a_stop_string_or_token_is_in_no_piece(tokenizer):
    ids = ids_of(tokenizer, "abcdefgh")
    assert complete(tokenizer, ids, [2, 2, 3], stop="cdef").pieces == ["a", "b", "", ""]
    assert complete(tokenizer, ids, [4, 3], Status.STOP).pieces == ["a", "bcde", "fg"]


def test_words_keep_the_spaces_that_they_lose_when_decoded_alone():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}))
    core.decoder = tokenizers.decoders.Metaspace()
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=core))
    assert complete(tokenizer, [0, 1, 2, 0], [2, 1]).pieces == [" a", " bc", " a"]


def test_the_page_shows_the_text_and_the_error_as_they_are(tokenizer):
    text, error = "\n<b>  &amp;\r\n</pre><script>'$x$\"", "<img src=x>"
    out = complete(tokenizer, ids_of(tokenizer, text), [3, 1, len(text) - 5])
    page = Page(dataclasses.replace(out, finish_reason="error", error=error, capture_error="<i>"))
    assert page.tags == {"pre", "span"}
    assert page.texts[:-1] == ["\n", "<b>", " ", text[5:]]
    assert page.texts[-1] == f"{len(text)} tokens, 10.33 a round, error: {error}, not captured: <i>"
    assert [each["title"] for each in page.attributes[:3]] == [
        "prefill: 1 token",
        "round 1: 3 tokens",
        "round 2: 1 token",
    ]
    assert all(left["style"] != right["style"] for left, right in itertools.pairwise(page.attributes))
    assert "\r" not in out._repr_html_()


def test_without_a_tokenizer_the_page_shows_ids():
    out = complete(None, [5, 6, 7, 8], [2, 1])
    assert out.pieces is None
    assert [text.split() for text in Page(out).texts[:-1]] == [["5"], ["6", "7"], ["8"]]


def test_an_empty_output(tokenizer):
    prompt = np.array([1])
    out = Request(
        prompt, dj.SamplingParams(max_new_tokens=0), transcript=Transcript(tokenizer, prompt, ())
    ).completion()
    assert (out.pieces, Page(out).texts) == ([], ["0 tokens, length"])


def test_nothing_is_split_until_it_is_asked_for(tokenizer, monkeypatch):
    monkeypatch.delattr(Transcript, "lengths_at")
    out = complete(tokenizer, ids_of(tokenizer, "abc"), [2])
    monkeypatch.undo()
    assert out.pieces == ["a", "bc"]


def test_copies_are_equal_and_carry_no_tokenizer(tokenizer):
    out = complete(tokenizer, ids_of(tokenizer, "abc"), [2])
    pickled = pickle.dumps(out)
    assert len(pickled) < 500
    for other in (pickle.loads(pickled), copy.deepcopy(out), dataclasses.replace(out)):
        assert (other, other.pieces) == (out, ["a", "bc"])

    fields = dataclasses.asdict(out)
    assert (len(fields), list(fields)[-1]) == (12, "capture_error")
    rebuilt = dj.Completion(**fields)
    assert (rebuilt, rebuilt.pieces, Page(rebuilt).texts[0]) == (out, None, "abc")
