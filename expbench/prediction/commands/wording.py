"""What a predicted script was found to do, in words."""

import shlex

from expbench.config.schema import Job
from expbench.config.script import arguments
from expbench.config.secret_variables import mask_for
from expbench.prediction.commands.records import ScriptSetup
from expbench.results.units import counted


def describe(job: Job, setup: ScriptSetup) -> str:
    """`job` is the one that is simulated."""
    options, script = job.parallelism, job.script
    command = shlex.join([*(script.command or [job.model.name]), *arguments(script)])
    found = [options.data] if options.data != "none" else []
    is_tf32 = job.train.tf32 and job.train.precision == "fp32"
    found.append("tf32" if is_tf32 else job.train.precision)
    if setup.recomputes:
        found.append("checkpointing")
    if job.compiler.backend:
        found.append(job.compiler.backend)
    passes = counted(setup.microbatches, "microbatch")
    if setup.samples:
        passes += f" of {counted(round(setup.samples), 'sample')}"
    if setup.tokens:
        passes += f" ({round(setup.tokens):,} tokens)"
    ranks = counted(job.processes, "rank")
    return f"{mask_for(job)(command)}, on {ranks}: {', '.join(found)}, {passes}"
