"""Lists of hosts, as Open MPI and MPICH write them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from expbench.config.errors import ConfigError
from expbench.config.schema import Cluster
from expbench.config.text import read_text

# No name starts with a dash, which ssh would take for an option.
_HOST = re.compile(r"(?P<name>(\w[\w.-]*@)?\w[\w.-]*)(:(?P<slots>\d{1,6}))?", re.ASCII)
_OPTION = re.compile(r"(slots|max[_-]slots)=(\d{1,6})", re.ASCII | re.IGNORECASE)


class Host(NamedTuple):
    name: str  # with user@, if one was given
    slots: int | None = None


def listed_hosts(cluster: Cluster) -> list[Host]:
    if cluster.hostfile:
        return parse_hosts(read_text(Path(cluster.hostfile)).split("\n"), cluster.hostfile)
    return parse_hosts(cluster.hosts, "cluster.hosts")


def parse_hosts(lines: Iterable[str], source: str) -> list[Host]:
    """A host that is listed several times has a slot for each."""
    hosts: dict[str, Host] = {}
    for number, line in enumerate(lines, start=1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            host = _parse(words)
            if host is None:
                raise ConfigError(
                    f"{source}, line {number}: cannot read {line.strip()[:80]!r}. "
                    "Write HOST, HOST slots=N or HOST:N, with N of 1 or more."
                )
            user, _, name = host.name.rpartition("@")
            key = f"{user}@{name.lower()}"
            if earlier := hosts.get(key):
                host = Host(earlier.name, (earlier.slots or 1) + (host.slots or 1))
            hosts[key] = host
    if not hosts:
        raise ConfigError(f"{source} names no host: list one on each line.")
    return list(hosts.values())


def _parse(words: list[str]) -> Host | None:
    host, options = _HOST.fullmatch(words[0]), [_OPTION.fullmatch(word) for word in words[1:]]
    if not (host and all(options)):
        return None
    counts = {option[1].lower() == "slots": option[2] for option in options if option}
    slots = host["slots"] or counts.get(True) or counts.get(False)
    if slots and int(slots) == 0:
        return None
    return Host(host["name"], int(slots) if slots else None)
