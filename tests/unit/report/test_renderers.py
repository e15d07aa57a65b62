"""One document, as the terminal, Markdown and a page show it."""

import html
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from expbench.report.document import (
    Answer,
    Charts,
    Details,
    Document,
    Lines,
    Links,
    PageOnly,
    Table,
    Text,
    TextOnly,
)
from expbench.report.fitting import shortened
from expbench.report.html import to_html
from expbench.report.markdown import to_markdown
from expbench.report.plots import Point, bars
from expbench.report.terminal import show, to_terminal
from support.marks import needs_browser
from support.pages import HOSTILE, texts

MARKUP = [
    HOSTILE[0],
    "\" onclick='x' &amp; {{ 7 * 7 }}",
    "[red]a[/b] :smile: \\",
    "a | b **c** _d_ `e` ~~f~~ [g](h) ![i](j) @k #1 $l$",
]
JOBS = Table(
    "jobs",
    ["job", "train.lr"],
    ["step ms"],
    [["a", "0.1", "9.50"], ["long name", "1", Text("1,000", sort_value=1000)], ["c", "2", ""]],
    minor_rows=[2],
    wraps_headings=True,
)
ANSWER = Answer(["It is ahead."], "Fastest", "job a", "expbench x=1")


class Page(HTMLParser):
    """The tags and the visible text of a page's <main>."""

    def __init__(self, document):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(to_html(document).partition("<main>")[2].partition("</main>")[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def structure(self):
        return [(tag, list(attributes)) for tag, attributes in self.tags if tag != "wbr"]

    def handle_data(self, data):
        if data.strip() and self.lasttag != "script":
            self.texts.append(data.strip())


def with_text_everywhere(text):
    table = Table("t", [text], [text], [[text, Text(text, text, text, text)]], is_sortable=True)
    charts = Charts(lambda: [bars(text, text, [Point(text, 1, note=text)])], text, text)
    details = Details(text, text, [Text(text)], [Lines([text], "code"), Links({text: text})])
    summary = [Answer([text], text, text, text), Lines([text])]
    return Document([table, charts, details], summary, [text], text, text)


def test_the_terminal_aligns_columns_and_starts_with_the_summary():
    assert to_terminal(Document([JOBS, Lines([]), Lines(["a note"])], [ANSWER])).split("\n") == [
        "",
        "Fastest: job a.",
        "  It is ahead.",
        "  To run it again: expbench x=1",
        "",
        "           train.   step",
        "job        lr         ms",
        "────────────────────────",
        "a          0.1      9.50",
        "long name  1       1,000",
        "",
        "a note",
    ]


def test_markdown_has_every_row():
    assert to_markdown(Document([JOBS], [Lines(["one", "two"])])).split("\n") == [
        "- one",
        "- two",
        "",
        "| job | train.lr | step ms |",
        "| --- | --- | --- |",
        "| a | 0.1 | 9.50 |",
        "| long name | 1 | 1,000 |",
        "| c | 2 |  |",
    ]


def test_a_page_starts_with_the_summary_and_has_every_row():
    page = Page(Document([JOBS], [ANSWER], ["careful"], "Title", "3 ok"))
    assert page.texts == [
        *("Title", "expbench · 3 ok", "Fastest", "job a", "It is ahead.", "expbench x=1"),
        *("careful", "job", "train.lr", "step ms", "a", "0.1", "9.50", "long name", "1", "1,000"),
        *("c", "2"),
    ]
    assert [found["data-value"] for _, found in page.tags if "data-value" in found] == ["1000"]


@pytest.mark.parametrize("render", [to_terminal, to_markdown])
def test_text_neither_shows_nor_builds_what_is_for_a_page(render):
    for_a_page = [Charts(pytest.fail), PageOnly(pytest.fail), Links({"a": "b"})]
    folded = Details("a", "title", [], [Lines(["folded"])])
    document = Document([*for_a_page, folded, TextOnly(lambda: [Lines(["shown"])])], title="title")
    assert render(document).strip("\n- ") == "shown"


def test_a_page_leaves_out_what_is_for_text_and_what_is_empty():
    empty = [Charts(list, "no charts", "no caption"), Table("t", ["no rows"], [], [])]
    document = Document([TextOnly(pytest.fail), *empty, PageOnly(lambda: [Lines(["shown"])])])
    assert Page(document).texts == ["expbench ·", "shown"]
    assert to_terminal(document := Document(empty)).strip() == to_markdown(document) == ""


@pytest.mark.parametrize("variables", [{"COLUMNS": "20"}, {"TERM": "dumb", "FORCE_COLOR": "1"}])
def test_a_wide_table_is_never_truncated_or_wrapped(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cells = ["several words " * 40 + "end", "9" * 300]
    *_, last = to_terminal(Document([Table("t", ["a"], ["b"], [cells])])).split("\n")
    assert last == "  ".join(cells)


def test_a_table_narrows_by_its_headings_then_its_minor_columns_then_its_names(monkeypatch):
    rows = [["kernel<" + "float, " * 9 + end + ">", "1", "22", "333"] for end in ("Add", "Mul")]
    table = Table(
        "t", ["name", "a.long_key"], ["minor", "ms"], rows, (), True, False, ["minor"], "name"
    )

    def lines(width):
        monkeypatch.setenv("COLUMNS", str(width))
        shown = to_terminal(Document([table])).split("\n")
        assert max(map(len, shown)) <= width
        return [line.split() for line in shown[1:]]

    assert lines(96)[1] == ["name", "long_key", "minor", "ms"]
    assert lines(95)[2] == ["name", "key", "minor", "ms"]
    assert lines(90)[2] == ["name", "key", "ms"] and "…" not in str(lines(90))
    assert [line[-3:] for line in lines(50)[-2:]] == [["Add>", "1", "333"], ["Mul>", "1", "333"]]


@given(st.lists(st.text("ab", max_size=12).map(lambda end: "k" * 30 + end + "z" * 20), max_size=2))
def test_two_names_that_differ_still_do_when_they_are_shortened(names):
    short = shortened(names, 24)
    assert len(set(short)) == len(set(names)) and all(len(name) <= 24 for name in short)


def test_sentences_wrap_but_commands_and_figures_stay_whole(piped):
    command = "expbench " + " ".join(f"key{number}=value" for number in range(12))
    lines = ["word " * 19 + "12.5 ms and `expbench resume DIR`", f"  Again: {command}"]
    assert to_terminal(Document([Lines(lines), Lines([lines[0]], "code")])).split("\n")[1:] == [
        "word " * 18 + "word",
        "  12.5 ms and `expbench resume DIR`",
        "  Again:",
        f"    {command}",
        "",
        lines[0],
    ]


def test_columns_line_up_with_wide_characters_tabs_and_line_breaks():
    rows = [["模型", "1"], ["a\tb", "2"], ["c\r\nd", "3"], ["  e", "4"]]
    lines = to_terminal(Document([Table("t", [""], [""], rows)])).split("\n")
    assert lines[-4:] == ["模型  1", "a b   2", "c d   3", "  e   4"]


def test_no_control_sequence_reaches_the_terminal(capsys):
    document = with_text_everywhere("a\x1b[2J\x07\x9b\x08b")
    for render in (to_terminal, to_markdown):
        show(document, render)
        output, errors = capsys.readouterr()
        assert errors == "warning: a?[2J???b\n" and output.replace("\n", "").isprintable()


@pytest.mark.parametrize("text", MARKUP)
def test_markup_stays_text_in_the_terminal(text):
    assert to_terminal(with_text_everywhere(text)).count(text) == 9


@pytest.mark.parametrize("text", MARKUP)
def test_markup_stays_text_in_markdown(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    shown = parser.render(to_markdown(with_text_everywhere(text)))
    tags = set(re.findall(r"<(\w+)", shown))
    assert tags - {"p"} == {"table", "thead", "tbody", "tr", "th", "td", "ul", "li"}
    assert html.unescape(shown).count(text) == 9


@pytest.mark.parametrize("text", MARKUP)
def test_markup_stays_text_in_a_page(text):
    page, plain = Page(with_text_everywhere(text)), Page(with_text_everywhere("PLAIN"))
    assert page.structure() == plain.structure()
    assert "".join(page.texts) == "".join(plain.texts).replace("PLAIN", text)


def test_a_link_stays_a_relative_path():
    page = Page(Document([Links({"log": "javascript:a b/#1?.log"})]))
    assert ("a", {"href": "./javascript%3Aa%20b/%231%3F.log"}) in page.tags


@needs_browser
def test_markup_stays_text_in_a_chart(browser, tmp_path):
    (tmp_path / "page.html").write_text(to_html(with_text_everywhere("<b>x</b> &amp;")), "utf-8")
    browser.get((tmp_path / "page.html").as_uri())
    assert texts(browser, ".ytick, .xtitle") == ["<b>x</b> &amp; ", "<b>x</b> &amp;"]
