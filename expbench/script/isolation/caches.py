"""The download and compile caches, which a measured script may really write to.

People keep checkpoints beside them, as under HF_HOME=/scratch. So a cache folder is writable as a
whole only if it holds nothing but its library's entries. Otherwise only those entries are.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

Layout = Mapping[str, Any]  # patterns of a folder's entries, each with its own layout or None


def _entries(patterns: str) -> Layout:
    return dict.fromkeys(patterns.split())


_HUB = _entries("models--* datasets--* spaces--* kernels--* .locks CACHEDIR.TAG version*.txt")
_DATASETS = _entries("*/*/[0-9]*.[0-9]*.[0-9]* *.lock downloads/extracted downloads/*.json")
_MODULES = _entries("*_modules __init__.py")
_HF_HOME = {"hub": _HUB, "datasets": _DATASETS, "modules": _MODULES}
_HF_HOME |= _entries("xet token stored_tokens accelerate .agent*")
# By environment variable: the cache's default name in the user's cache folder, and its layout.
_CACHES: dict[str, tuple[str | None, Layout]] = {
    "HF_HOME": ("huggingface", _HF_HOME),
    "HF_HUB_CACHE": (None, _HUB),
    "HUGGINGFACE_HUB_CACHE": (None, _HUB),
    "HF_DATASETS_CACHE": (None, _DATASETS),
    "HF_MODULES_CACHE": (None, _MODULES),
    "TORCH_HOME": ("torch", _entries("hub kernels")),
    "TORCH_EXTENSIONS_DIR": ("torch_extensions", _entries("*/build.ninja py[0-9]*")),
    "TIKTOKEN_CACHE_DIR": (None, _entries("[0-9a-f]" * 40)),
    "CUDA_CACHE_PATH": (None, _entries("[0-9a-f] index")),
}
_IN_THE_CACHE_FOLDER = ("flashinfer", "miopen", "vllm", "pip", "uv")
_IN_THE_HOME_FOLDER = (".nv", ".triton")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()


def writable_caches(temporary: Path, project: Collection[Path]) -> Iterator[Path]:
    yield from (cache_folder() / name for name in _IN_THE_CACHE_FOLDER)
    yield from (Path.home() / name for name in _IN_THE_HOME_FOLDER)
    yield temporary / "data-gym-cache"  # tiktoken's
    for variable, (name, layout) in _CACHES.items():
        if named := os.environ.get(variable) or (name and cache_folder() / name):
            folder = Path(named).expanduser()
            with suppress(OSError):
                if os.environ.get(variable) or folder.parent not in project:
                    folder.mkdir(parents=True, exist_ok=True)
                yield from _own_parts(folder, layout)[0]


def without_dataset_caches(folders: list[Path]) -> list[Path]:
    """Keeps the hub's downloads, even if they were writable only as a part of HF_HOME."""
    home = Path(os.environ.get("HF_HOME") or cache_folder() / "huggingface").expanduser().resolve()
    datasets = Path(os.environ.get("HF_DATASETS_CACHE") or home / "datasets").expanduser().resolve()
    kept = [x for x in folders if x != home and not x.is_relative_to(datasets)]
    if home in folders:
        (home / "hub").mkdir(exist_ok=True)
        kept.append((home / "hub").resolve())
    return kept


def _own_parts(folder: Path, layout: Layout) -> tuple[list[Path], bool]:
    """The library's own folders inside `folder`, and whether it holds nothing else."""
    parts: list[Path] = []
    whole: set[Path] = set()
    for pattern, inner in layout.items():
        for entry in {folder / path.relative_to(folder).parts[0] for path in folder.glob(pattern)}:
            found, is_whole = _own_parts(entry, inner) if inner else ([entry], True)
            parts += filter(Path.is_dir, found)
            if is_whole:
                whole.add(entry)
    if whole != set(folder.iterdir()):
        return parts, False
    elsewhere = (part for part in parts if not part.resolve().is_relative_to(folder.resolve()))
    return [folder, *elsewhere], True


def keep_new_entries(folder: Path, real: Path) -> None:
    """Copies new entries from the layer to the user's real cache folder, for unknown libraries.

    Call it at the end of start-up, when the script has downloaded but not yet saved a checkpoint.
    """
    for entry in folder.iterdir():
        target, staged = real / entry.name, real / f".{entry.name}.{os.getpid()}"
        if os.path.lexists(target) or entry.is_symlink():
            continue
        try:
            if entry.is_file():
                os.link(shutil.copy2(entry, staged), target)  # which never replaces a file
            elif any(map(Path.is_file, entry.rglob("*"))):
                shutil.copytree(entry, staged, symlinks=True).rename(target)
        except OSError:  # it is only a cache
            shutil.rmtree(staged, ignore_errors=True)
        with suppress(OSError):
            staged.unlink()
