"""The commands in the docs, at tiny size."""

import re
import shlex
from pathlib import Path

import pytest

from expbench.config.compose import Composer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other tests run these against real clusters, libraries and folders. Here they need only compose.
NEEDS_MORE = re.compile(r"cluster=(slurm|ssh|ec2)|model=(hf|timm|torchbench)\b|outputs/FOLDER")
OWN_FILES = re.compile(r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", re.DOTALL)


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    text = re.sub(r"repeats=\d+", "repeats=1", text)  # quick, and no gate trips by chance
    return [
        line.replace("inductor", "aot_eager")
        for line in re.findall(r"(?m)^    expbench\b(.*)", text)
    ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if commands(page)], ids=lambda page: page.name
)
def test_the_commands_work(page, bench, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in (file for each in PAGES for file in OWN_FILES.findall(each.read_text())):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    for line in commands(page):
        words = shlex.split(line)
        settings = [word for word in words if "=" in word]
        if NEEDS_MORE.search(line):
            composer = Composer()
            master = composer.master(settings)
            assert composer.expand(master)
        elif words and words[0].isalpha():
            done = cli(*words)
            assert done.returncode == 0, done.stderr
        else:
            folder = words[words.index("--config-dir") + 1] if "--config-dir" in words else None
            if "aot_eager" in line:  # tracing is slow: one world size, and one block
                settings = [each for each in settings if each != "world_size=1,2"]
                settings.append("compiler.scope=blocks")
            if "hydra.sweep.dir" in line:  # a later command may read its traces
                settings.append("profiler=trace")
            results = bench("model.size=tiny", *settings, config_dir=folder)
            assert {result.status for result in results} == {"ok"}, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
