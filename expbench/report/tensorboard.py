"""A job as one TensorBoard run: per-step scalars, and a row of the HParams table."""

import io
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from expbench.config.keys import flatten, spell
from expbench.results.directory import RunDirectory, write_whole
from expbench.results.schema import Result


def write_tensorboard(result: Result, directory: RunDirectory) -> None:
    # Slow to import, and not needed by a command that ends in --help or an error.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    content, now = io.BytesIO(), time.time()
    writer = RecordWriter(content)

    def write(**fields: Any) -> None:
        writer.write(Event(wall_time=now, **fields).SerializeToString())

    def write_scalars(step: int, scalars: Mapping[str, float | None]) -> None:
        known = {tag: value for tag, value in scalars.items() if value is not None}
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in known.items()]
        write(step=step, summary=Summary(value=values))

    write(file_version="brain.Event:2")
    # In this file rather than through add_hparams, which would show as a second run.
    row = hparams_pb(_hparams(result), trial_id=str(directory.path))
    write(summary=Summary.FromString(row.SerializeToString()))
    write_scalars(0, _summary(result))
    for step, scalars in enumerate(_steps(result), start=1):
        write_scalars(step, scalars)
    write_whole(directory.tensorboard / "events.out.tfevents.expbench", content.getvalue())


def _hparams(result: Result) -> dict[str, bool | float | str]:
    """The same keys for every job, because TensorBoard drops columns that some runs lack."""
    settings = flatten(result.config) | {"status": result.status}
    del settings["model.sizes"]
    return {
        key: value if isinstance(value, int | float) else spell(value)
        for key, value in settings.items()
    }


def _summary(result: Result) -> dict[str, float | None]:
    return {
        "summary/step_ms": result.step_ms.median if result.step_ms else None,
        "summary/samples_per_s": result.throughput.samples_per_s,
        "summary/tokens_per_s": result.throughput.tokens_per_s,
        "summary/mfu": result.throughput.mfu,
        "summary/peak_memory_bytes": result.memory.peak_bytes,
        "summary/compile_cold_s": result.compile.cold_s,
    }


def _steps(result: Result) -> Iterator[dict[str, float | None]]:
    """The timed steps of every launch, one launch after another."""
    for launch in result.launches:
        losses = launch.losses[-len(launch.step_ms) :]
        for index, (step_ms, loss) in enumerate(zip(launch.step_ms, losses, strict=True)):
            yield {
                "step/time_ms": step_ms,
                "step/device_time_ms": launch.device_ms[index] if launch.device_ms else None,
                "step/loss": math.nan if loss is None else loss,
                "step/samples_per_s": result.config["train"]["global_batch_size"] * 1000 / step_ms,
                "step/peak_memory_bytes": result.memory.peak_bytes,
            }
