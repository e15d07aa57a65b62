"""What a command has to say, independent of the format. All text is plain: renderers escape it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from expbench.report.plots import Chart


class Text(Struct):
    """A table cell or a caption, with what only a page can show of it."""

    text: str
    style: str = ""  # a class of page.css
    anchor: str = ""  # of the Details that it links to
    sort_value: object = None

    def __str__(self) -> str:
        return self.text


class Lines(Struct):
    lines: Sequence[str]
    style: Literal["", "heading", "quiet", "finding", "warning", "code"] = ""


class Answer(Struct):
    """A conclusion, which a page highlights."""

    lines: Sequence[str]
    topic: str = ""
    headline: str = ""
    command: str = ""  # reruns the job that the headline names


class Table(Struct):
    name: str  # its class on a page, and its tag in TensorBoard
    text_columns: Sequence[str]
    number_columns: Sequence[str]  # they follow the text columns, and are aligned to the right
    rows: Sequence[Sequence[str | Text]]
    minor_rows: Collection[int] = ()  # indices of the rows that the terminal leaves out
    wraps_headings: bool = False
    is_sortable: bool = False
    # For a terminal that is too narrow: what to leave out, in this order, and what to shorten.
    minor_columns: Sequence[str] = ()
    name_column: str | None = None
    row_notes: Sequence[str] = ()  # for the terminal, a line below each row


class Charts(Struct):
    build: Callable[[], Iterable[Chart]]
    title: str = ""
    caption: str = ""


class Links(Struct):
    files: Mapping[str, str]  # each name's path, relative to the page


class Details(Struct):
    """A section that is folded until it is clicked."""

    anchor: str
    title: str
    caption: Sequence[Text]
    blocks: Sequence["Block"]
    is_open: bool = False


class PageOnly(Struct):
    """Like Charts, it is built when it is rendered, so the other formats do not pay for it."""

    build: Callable[[], Iterable["Block"]]


class TextOnly(Struct):
    """For the terminal and Markdown."""

    build: Callable[[], Iterable["Block"]]


Block = Lines | Answer | Table | Charts | Links | Details | PageOnly | TextOnly


class Document(Struct):
    """Every format starts with the summary."""

    body: Sequence[Block] = ()
    summary: Sequence[Block] = ()
    warnings: Sequence[str] = ()  # about the input; a command prints them on standard error
    title: str = ""  # of the page
    subtitle: str = ""

    def as_text(self, lines: Callable[[Lines], str], table: Callable[[Table], str]) -> str:
        """The blocks that text can show, each formatted by one of these two functions."""

        def paragraphs(blocks: Iterable[Block]) -> Iterator[str]:
            for block in blocks:
                if isinstance(block, TextOnly):
                    yield from paragraphs(block.build())
                elif isinstance(block, Answer) and block.headline:
                    details = [*block.lines, f"To run it again: {block.command}"]
                    indented = (f"  {line}" for line in details)
                    yield lines(Lines([f"{block.topic}: {block.headline}.", *indented]))
                elif isinstance(block, Answer):
                    yield lines(Lines(block.lines))
                elif isinstance(block, Lines):
                    yield lines(block)
                elif isinstance(block, Table) and block.rows:
                    yield table(block)

        return "\n\n".join(filter(None, paragraphs([*self.summary, *self.body])))
