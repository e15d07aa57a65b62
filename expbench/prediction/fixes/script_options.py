"""What saves memory in a user's script: the keys that act on it, and edits that no key can make."""

from collections.abc import Iterator

from expbench.config.errors import Conflict
from expbench.config.keys import updated
from expbench.config.limits import LOSS_CHUNKS
from expbench.prediction.commands.jobs import hides_blocks
from expbench.prediction.commands.records import Recorded
from expbench.prediction.events import Operator
from expbench.prediction.fixes.options import (
    CHECKPOINTING,
    LOSS,
    MICROBATCHES,
    RANKS,
    SHARDING,
    Changed,
    Option,
    Settings,
    more_ranks,
    smaller,
    typed_overrides,
)
from expbench.results.prediction import Prediction
from expbench.sweep.fixes import Shortage

_PARTS, _CHUNKS = "train.microbatches", "train.loss_chunks"  # see commands.what_if
_CHECKPOINTING = "parallelism.checkpointing"
_BATCH_SETTINGS = {
    "transformers": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "lightning": ("the DataLoader's batch_size", "accumulate_grad_batches"),
}
_NOTABLE = 0.05  # of the peak


class ScriptOptions:
    def __init__(self, shortage: Shortage, found: Recorded, base: Prediction) -> None:
        self.shortage, self._found, self._base = shortage, found, base
        self._job, self._setup = shortage.job, found.setup
        self._edited_keys = [_PARTS, _CHUNKS]
        if hides_blocks(self._job, self._setup):
            self._edited_keys.append(_CHECKPOINTING)

    def options(self) -> Iterator[Option]:
        """Each value of a key that changes the step takes a run of the script, so there are few."""
        job, setup = self._job, self._setup
        strategy = setup.settings["parallelism.data"]
        if job.train.attention == "math":
            yield "attention", [{"train.attention": "auto"}]
        if self._peaks_in_an_unfused_optimizer():
            yield "optimizer", [{"train.fused_optimizer": True}]
        if setup.rows and not setup.has_batch_norm:
            yield MICROBATCHES, [{_PARTS: setup.rows // size} for size in smaller(setup.rows)]
        if setup.vocabulary:
            yield LOSS, [{_CHUNKS: LOSS_CHUNKS}]
        if strategy == "ddp" and job.parallelism.name != "fsdp":
            names = ["fsdp"] if job.parallelism.name == "zero1" else ["zero1", "fsdp"]
            yield SHARDING, [{"parallelism": name} for name in names]
        if not setup.recomputes and job.parallelism.checkpointing != 1:
            yield CHECKPOINTING, [{_CHECKPOINTING: 1}]
        if strategy != "none" and not job.script.is_started_once:
            yield RANKS, more_ranks(job)

    def changed(self, settings: Settings) -> Changed:
        keys = {key: value for key, value in settings.items() if key not in self._edited_keys}
        changes = sorted({*self._job.script.changes, *keys} - {"world_size"})
        values = {"parallelism.name" if k == "parallelism" else k: x for k, x in settings.items()}
        job = updated(self._job, values | {"script.changes": changes})
        return Changed(job, typed_overrides(keys), list(self._edits(settings)))

    def notes(self, uses_microbatches: bool) -> Iterator[str]:
        if self._setup.has_batch_norm:
            yield "Smaller microbatches are left out, since they would change what BatchNorm sees."
        elif uses_microbatches:
            yield "Microbatches train the same unless the loss compares samples with each other."
        blocks = (segment for segment in self._found.recording.segments if segment.is_block)
        operators = (x for block in blocks for x in block.forward if isinstance(x, Operator))
        if self._job.train.attention != "math" and any(map(_makes_scores, operators)):
            yield (
                "The script's attention keeps all of its scores. A fused kernel would not, which "
                "is not priced here: call scaled_dot_product_attention (in transformers, "
                "attn_implementation=sdpa), with arguments that such a kernel takes."
            )

    def _edits(self, settings: Settings) -> Iterator[str]:
        setup = self._setup
        if parts := settings.get(_PARTS):
            edit = f"split each forward pass into {parts} microbatches"
            if names := _BATCH_SETTINGS.get(setup.framework or ""):
                yield f"{edit}: divide {names[0]} by {parts}, and multiply {names[1]} by {parts}"
            else:
                yield f"{edit} of {(setup.rows or 0) // parts}, and accumulate their gradients"
        if chunks := settings.get(_CHUNKS):
            yield (
                f"compute the head and the loss in {chunks} checkpointed chunks of the tokens, or "
                "with a fused linear cross-entropy"
            )
        if _CHECKPOINTING in settings and _CHECKPOINTING in self._edited_keys:
            yield "call each block through torch.utils.checkpoint.checkpoint"
        if "world_size" in settings and not self.shortage.batch_may_grow:
            factor = settings["world_size"] // self._job.processes
            samples = setup.microbatches * (1 if setup.has_batch_norm else setup.rows or 1)
            if samples % factor:
                raise Conflict("The global batch does not divide among the ranks.")
            yield f"give each rank 1/{factor} as many samples a step, to keep the global batch"

    def _peaks_in_an_unfused_optimizer(self) -> bool:
        held, peak = self._base.peak_by_category or {}, self._base.peak_bytes or 0
        is_after_backward = held.get("activations", 0) < _NOTABLE * peak < held.get("temporary", 0)
        is_fused = self._setup.settings.get("train.fused_optimizer")
        return self._setup.can_fuse_optimizer and is_after_backward and not is_fused


def _makes_scores(operator: Operator) -> bool:
    return operator.name in ("_softmax", "_safe_softmax") and sum(operator.writes.values()) > 2**24
