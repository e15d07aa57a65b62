"""Every key of a job, with its type, limits, default and documentation.

Hydra composes over these classes, and a `Job` is what the ranks read from job.yaml. Each group has
one class for all of its options, so that any key can be swept together with any option.

The docstring under a field is its entry in docs/configuration.md, and its links are relative to
that page. After changing a field, run scripts/config_reference.py.
"""

# ruff: noqa: F401
from expbench.config.schema.cluster import Cluster
from expbench.config.schema.features import Collectives, Predict, Script, Tune, Wandb, Watch
from expbench.config.schema.job import GROUPS, MAX_LAUNCHES, Job
from expbench.config.schema.model import CUSTOM_BUILDER, Lora, Model, Shape, Size
from expbench.config.schema.parallelism import ONE_STAGE_SCHEDULES, SCHEDULES, Parallelism
from expbench.config.schema.train import PRECISIONS, Compiler, Data, Profiler, Train
