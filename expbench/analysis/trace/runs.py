"""The diagnosis of one of our own jobs, whose settings are known."""

from statistics import median

from expbench.analysis.trace.diagnose import diagnose
from expbench.analysis.trace.evidence import Context
from expbench.config.keys import flatten
from expbench.results.diagnosis import Diagnosis
from expbench.results.directory import RunDirectory
from expbench.results.schema import Result


def diagnose_job(directory: RunDirectory, result: Result) -> Diagnosis:
    timed_us = 1000 * median(result.launches[0].step_ms) if result.launches else None
    nodes = result.environment.nodes if result.environment else []
    is_cpu_loopback = result.config["device"] == "cpu" and len(nodes) == 1
    return diagnose(directory.path, Context(flatten(result.config), timed_us, is_cpu_loopback))
