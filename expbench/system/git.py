"""Reading a git repository. Its working tree, index and stash stay as they are."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path


def git(folder: Path, *arguments: str, env: Mapping[str, str] | None = None) -> bytes | None:
    """A git command's output, or None if it fails or git is not installed."""
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, env=env)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout


def current_commit() -> str | None:
    """That of the working folder, which is the user's project. It may end in -dirty."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    return None


def top_level(folder: Path) -> Path | None:
    """The root of the repository that holds a folder."""
    top = git(folder, "rev-parse", "--show-toplevel")
    return Path(os.fsdecode(top.removesuffix(b"\n"))) if top else None


def commit_hash(root: Path, revision: str) -> str | None:
    name = f"{revision}^{{commit}}"
    found = git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", name)
    return found.decode().strip() if found else None


def file_at(root: Path, commit: str, file: Path) -> bytes | None:
    """The content that a commit has for a path under `root`, or None if it does not track it."""
    if not file.is_relative_to(root):
        return None
    return git(root, "cat-file", "blob", f"{commit}:{file.relative_to(root)}")


def has_uncommitted_changes(root: Path) -> bool:
    return bool(git(root, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no"))


def commit_subject(root: Path, commit: str) -> str:
    subject = git(root, "log", "-1", "--no-show-signature", "--format=%s", commit, "--")
    return (subject or b"").decode(errors="replace").strip()


def commit_depth(root: Path, commit: str) -> int:
    """The number of commits in its history."""
    return int(git(root, "rev-list", "--count", commit, "--") or 0)


def tree_entries(root: Path, commit: str) -> Iterator[tuple[str, str, int, str]]:
    """The type, hash, size and path of each file and submodule of a commit."""
    for line in (git(root, "ls-tree", "-r", "-l", "-z", commit) or b"").split(b"\0")[:-1]:
        fields, _, path = line.partition(b"\t")
        _, kind, name, size = fields.decode().split()
        yield kind, name, int(size) if size.isdecimal() else 0, os.fsdecode(path)


@cache
def tree_bytes(root: Path, commit: str) -> int:
    return sum(size for _, _, size, _ in tree_entries(root, commit))
