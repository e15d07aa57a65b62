"""Where the legacy FullyShardedDataParallel differs from fully_shard: each unit is one tensor."""

from expbench.prediction.shards import REDUCE_INPUT, Sharded, Unit


class FlatSharded(Sharded):
    """Weights are views of the all-gather's buffer. Buffers are freed with `record_stream`."""

    def allocate_weights(self) -> None:
        shards = (sum(x.bytes for x in unit.parameters) / unit.ranks for unit in self._all())
        self.memory.allocate("parameters", shards)

    def _copy_out(self, unit: Unit, is_forward: bool) -> None:
        is_cast = any(each.used_bytes != each.bytes for each in unit.parameters)
        if unit.ranks == 1 and is_cast:
            self.memory.allocate("parameters", [unit.gathered_bytes], (unit, "buffer"))
            self.move(3 * unit.gathered_bytes)

    def _reshard(self, unit: Unit) -> None:
        if unit.is_gathered:
            self.memory.free((unit, "buffer"), is_in_use=True)
            unit.is_gathered = False

    def _reduce(self, unit: Unit) -> None:
        super()._reduce(unit)
        self.memory.free(REDUCE_INPUT, is_in_use=True)
