"""Rendering a self-contained page, which works offline."""

from importlib import resources
from pathlib import Path
from typing import Any

from expbench.config.errors import ConfigError
from expbench.results.directory import write_atomically


def render(template: str, **content: Any) -> str:
    import jinja2

    assets = resources.files("expbench.report") / "templates"
    # Read the file directly: importing plotly's helper takes longer than the whole report.
    plotly = resources.files("plotly") / "package_data/plotly.min.js"
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("expbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[file.read_text("utf-8") for file in (plotly, assets / "page.js")],
        **content,
    )


def check_destination(file: Path) -> None:
    """Called before the slow work. It also keeps a page from replacing another kind of file."""
    if file.is_dir() or not file.parent.is_dir():
        raise ConfigError(f"Cannot write {file}: give --html a file in a folder that exists.")
    if file.exists() and file.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"{file} exists, and is not a page: give --html another name.")


def write_page(file: Path, **content: Any) -> None:
    write_atomically(file, render("findings.html", **content).encode(errors="replace"))
