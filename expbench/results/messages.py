"""What a driver and a node runner say to each other: a line of JSON for each message.

driver                  runner
Greeting                Hello
for each launch:
  Prepare               Ready
  Start                 Beat and Chunk as it goes; then Done, a Failure for each rank, or Overdue
  Dump, if Overdue      Stacks
  Stop                  Chunk for what is left, Ended
Leave, or end of input
"""

import msgspec

from expbench.config.machine import Hardware
from expbench.config.schema import Job
from expbench.results.samples import LaunchRequest
from expbench.results.schema import Error, Status

# Sets our lines apart from what a login shell or a launcher prints.
_MARK = b"@expbench "


class _Message(msgspec.Struct, tag=True):
    pass


class Greeting(_Message):
    token: str  # names this command's compile caches
    variables: dict[str, str]
    toward: str | None  # an address on the network that the ranks are to use; None for loopback
    interface: str | None


class Hello(_Message):
    versions: dict[str, str]
    hardware: Hardware
    cpu_identity: str
    interfaces: dict[str, str]  # an address for each
    interface: str | None  # None if the one that was asked for is not there


class Prepare(_Message):
    job: Job
    listen_on: str | None  # for the node of rank 0


class Ready(_Message):
    port: int | None


class Start(_Message):
    request: LaunchRequest
    is_mirrored: bool  # whether files come back as Chunks, or are written in place
    store: tuple[str, int]
    name: str
    ranks: list[int]
    first_local_rank: int
    ranks_on_host: list[int]  # more than `ranks`, where each has a runner of its own
    ranks_on_cpus: int
    threads: int
    interface: str


class Beat(_Message):
    pass


class Chunk(_Message):
    path: str  # within the run directory
    data: bytes
    is_last: bool | None  # None for a log, which only grows


class Done(_Message):
    pass


class Failure(_Message):
    status: Status
    error: Error
    at: float
    is_echo: bool = False  # a broken connection: the cause is on another rank


class Overdue(_Message):
    is_in_step: bool


class Dump(_Message):
    pass


class Stacks(_Message):
    by_rank: dict[int, str]


class Stop(_Message):
    pass


class Ended(_Message):
    pass


class Leave(_Message):
    """Unlike the end of input, this keeps the compile caches, for a later runner."""


Message = (Greeting | Hello | Prepare | Ready | Start | Beat | Chunk | Done | Failure | Overdue) | (
    Dump | Stacks | Stop | Ended | Leave
)
_DECODER = msgspec.json.Decoder(Message)


def encode(message: Message) -> bytes:
    return _MARK + msgspec.json.encode(message) + b"\n"


def decode(line: bytes) -> Message | None:
    """None for a line that is not ours, or that was cut short."""
    _, mark, content = line.partition(_MARK)
    return _DECODER.decode(content) if mark and line.endswith(b"\n") else None
