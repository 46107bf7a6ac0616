import pytest

from predictor.stated import find_stated_length


@pytest.mark.parametrize(
    ("text", "tokens", "bound"),
    [
        ("answer in one word.", 1.4, 0),
        ("write a 2,000-word essay", 2800, 0),
        ("2000 words on rome", 2800, 0),
        ("about 2k words", 2800, 0),
        ("two thousand words", 2800, 0),
        ("300-500 words", 700, 0),
        ("in no more than 50 words", 70, -1),
        ("at least 3 paragraphs", 330, 1),
        ("two short sentences", 56, 0),
        ("one sentence of summary, then 500 words", 700, 0),
        ("is it? yes or no", 1.4, 1),
        ("ответь одним словом", 1.8, 0),
        ("эссе не менее 1 000 слов", 1800, 1),
        ("写一篇800字的作文", 600, 0),
        ("写三千字", 2250, 0),
        ("用一句话回答", 28, 0),
        ("100字以内", 75, -1),
        ("999999 pages", 100_000, 0),
    ],
)
def test_finds_a_stated_length(text, tokens, bound):
    assert find_stated_length(text)[:2] == (pytest.approx(tokens), bound)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "what does this word mean",
        "solve 2 linear equations",
        "someone words it",
        "写一段代码",
        "第三段",
        "²³ words",
    ],
)
def test_finds_none_where_none_is_stated(text):
    assert find_stated_length(text) == (0, 0, 0)


@pytest.mark.parametrize(("text", "items"), [("give me 25 ideas", 25), ("please list ten birds", 10)])
def test_counts_the_items_asked_for(text, items):
    assert find_stated_length(text).items == items
