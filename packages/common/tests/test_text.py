import pytest
from hypothesis import given
from hypothesis import strategies as st

from pt2_common.text import plain, search_words, setting_value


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
