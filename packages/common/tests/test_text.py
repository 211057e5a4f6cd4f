import pytest
from hypothesis import given
from hypothesis import strategies as st

from pt2_common.text import (
    counted,
    did_you_mean,
    error_line,
    first_line,
    plain,
    search_words,
    setting_value,
    signal_name,
    split_setting,
)


@given(st.text())
def test_plain_text_is_one_printable_line_of_the_same_length(text):
    assert plain(text).isprintable()
    assert len(plain(text)) == len(text)


@pytest.mark.parametrize(
    ("text", "words"), [(None, [""]), (" ,", [""]), ("Cond or a_b, c,", ["cond", "a_b", "c"])]
)
def test_search_words(text, words):
    assert search_words(text) == words


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("false", False), ("TRUE", True), ("none", None), ("8", 8), ("[1, 'a']", [1, "a"])],
        *[("ATEN,CPP", "ATEN,CPP"), ("'8'", "8"), ("", ""), ("{[]: 1}", "{[]: 1}")],
    ],
)
def test_setting_values(text, value):
    assert repr(setting_value(text)) == repr(value)


def test_first_lines():
    assert [first_line(text) for text in ("", "\n  a \r\nb", "a\rb")] == ["", "a", "a"]
    assert error_line(ValueError("\nbad\nmore")) == "ValueError: bad"
    assert error_line(KeyboardInterrupt()) == "KeyboardInterrupt"


def test_counts():
    found = [counted(*pair) for pair in [(1, "query"), (2, "query"), (0, "call"), (3, "replay")]]
    assert found == ["1 query", "2 queries", "0 calls", "3 replays"]


def test_hints():
    assert did_you_mean("strikt", {"strict": 1, "trees": 2}) == "; did you mean strict?"
    assert did_you_mean("other", ["strict"]) == ""


def test_signal_names():
    assert (signal_name(11), signal_name(200)) == ("SIGSEGV", "signal 200")


def test_a_setting_is_split_at_its_first_equals_sign():
    assert split_setting(" a.b = x=1 ") == ("a.b", "x=1")
    for text in ("a", "=1"):
        with pytest.raises(ValueError, match="KEY=VALUE"):
            split_setting(text)
