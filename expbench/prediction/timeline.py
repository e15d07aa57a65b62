"""One rank's clocks and memory: its host, its compute stream, and a stream for each axis."""

from collections import defaultdict
from dataclasses import dataclass, field

from expbench.config.hardware import Profile
from expbench.prediction.memory import Memory, Usage
from expbench.prediction.network import Group, Network


@dataclass(slots=True)
class Work:
    """A run of operators, reduced to what it does to the clocks and to the memory."""

    host: float = 0.0  # the time to launch them
    device: float = 0.0  # the time to run them, if they are all queued
    latency: float = 0.0  # from the first launch to their end, on an idle device
    synchronizes: bool = False
    seconds: dict[str, float] = field(default_factory=dict)  # `device`, by kind of work
    usage: Usage = field(default_factory=Usage)

    def launch(self, host: float, kind: str, seconds: float) -> None:
        self.host += host
        self.device += seconds
        self.latency = max(self.latency, self.host) + seconds
        self.seconds[kind] = self.seconds.get(kind, 0.0) + seconds

    def share(self, part: float) -> "Work":
        """A part of its time, with none of its memory."""
        times = Work(self.host * part, self.device * part, self.latency * part, self.synchronizes)
        times.seconds = {kind: seconds * part for kind, seconds in self.seconds.items()}
        return times


class Timeline:
    """A CPU has no queue: its one thread launches an operator and then runs it."""

    def __init__(self, profile: Profile, network: Network) -> None:
        self._profile, self._network, self._has_queue = profile, network, not profile.is_cpu
        self.host = self.device = 0.0
        self._streams: dict[str, float] = defaultdict(float)
        self.seconds: dict[str, float] = defaultdict(float)  # adds up to `device`
        self.memory = Memory()

    @property
    def peak(self) -> int:
        return self.memory.peak

    @property
    def held_at_peak(self) -> dict[str, int]:
        return self.memory.held_at_peak

    def run(self, work: Work) -> None:
        self.spend(work.host, work.device, work.latency)
        for kind, seconds in work.seconds.items():
            self.seconds[kind] += seconds
        if work.synchronizes:
            self.host = self.device

    def launch(self, host: float, kind: str = "host", seconds: float = 0.0) -> None:
        self.spend(host, seconds, host + seconds)
        self.seconds[kind] += seconds

    def spend(self, host: float, device: float, latency: float) -> None:
        idle = max(0.0, self.host + latency - self.device - device) if self._has_queue else host
        self.seconds["host"] += idle
        self.device += idle + device
        self.host = self.host + host if self._has_queue else self.device

    def start(self, op: str, axis: str, size: float, after: float | None = None) -> float:
        """Starts a collective once the device has reached `after`, and returns when it will end."""
        group = self._network.groups[axis]
        if group.ranks == 1:
            return after or 0.0
        return self.transfer(axis, group, self._network.seconds(op, group, size), after)

    def transfer(self, stream: str, group: Group, seconds: float, after: float | None) -> float:
        self.launch(self._profile.collective_us / 1e6)
        ready = max(self.host, self.device if after is None else after)
        end = self._streams[stream] = max(self._streams[stream], ready) + seconds
        lost = seconds * self._network.interference(group)
        self.wait(min(self.device + lost, max(self.device, end)))
        return end

    def wait(self, until: float, kind: str = "communication") -> None:
        if until > self.device:
            self.seconds[kind] += until - self.device
            self.device = until
            self.host = self.host if self._has_queue else until

    def repeat(self, since: dict[str, float], times: float) -> None:
        """Spends again what was spent since `seconds` had those values."""
        for kind, seconds in self.seconds.items():
            more = times * (seconds - since.get(kind, 0.0))
            self.seconds[kind] += more
            self.host, self.device = self.host + more, self.device + more
