"""A document as a self-contained page, which works offline."""

import gzip
from base64 import b64encode
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

import msgspec

from expbench.report.document import Block, Document, Lines, PageOnly
from expbench.results.directory import write_atomically

# Later folded sections are stored compressed, and the browser's search finds them once opened.
_MAX_PLAIN_SECTIONS = 32


class _Packed:
    """The HTML of folded sections, which page.js unpacks when one is opened."""

    def __init__(self) -> None:
        self.sections: dict[str, str] = {}
        self._plain = 0

    def unless_few(self, anchor: str, html: str) -> str:
        if self._plain < _MAX_PLAIN_SECTIONS:
            self._plain += 1
            return html
        self.sections[anchor] = html.encode(errors="replace").decode()
        return ""

    def as_base64(self) -> str:
        return b64encode(gzip.compress(msgspec.json.encode(self.sections), 3, mtime=0)).decode()


def to_html(document: Document) -> str:
    import jinja2

    assets = resources.files("expbench.report") / "templates"
    # Read the file directly: importing plotly's helper takes longer than the whole report.
    plotly = resources.files("plotly") / "package_data/plotly.min.js"
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        document=document,
        blocks=[*document.summary, Lines(document.warnings, "warning"), *document.body],
        with_kinds=_with_kinds,
        packed=_Packed(),
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[file.read_text("utf-8") for file in (plotly, assets / "page.js")],
    )


def write_page(file: Path, document: Document) -> None:
    write_atomically(file, to_html(document).encode(errors="replace"))


def _with_kinds(blocks: Iterable[Block]) -> Iterator[tuple[str, Block]]:
    """Each block with the name of its class. The template skips those that it does not know."""
    for block in blocks:
        if isinstance(block, PageOnly):
            yield from _with_kinds(block.build())
        else:
            yield type(block).__name__, block
