"""The error on published runs, with each source left out of the fit, beside llm-analysis."""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import published
from measuring import HERE, PEERS, judge
from prediction_fit import StepFit, predictor, values_for, with_values

from expbench import Prediction
from expbench.config.keys import updated

SCALED_TARGETS = {"mpt": 10, "vtrain": 15, "playbook": 18}
MODEL = ("gpu", "gpus", "layers", "hidden", "seq_len", "global_batch", "precision", "compiled")


def mean_error(ratios) -> float:
    return 100 * float(np.abs(ratios - 1).mean())


def scaled(ratios):
    return ratios / np.median(ratios)


def regrets(runs, ratios) -> list[float]:
    """How much slower the layout that is predicted best is than the best, among like runs."""
    groups = defaultdict(list)
    for run, ratio in zip(runs, ratios, strict=True):
        groups[tuple(run.row[key] for key in MODEL)].append((ratio * run.step_ms, run.step_ms))
    choices = (group for group in groups.values() if len(group) > 1)
    return [100 * (min(group)[1] / min(ms for _, ms in group) - 1) for group in choices]


def peers_ratios(runs):
    command = [PEERS / "python", HERE / "peer_llm_analysis.py"]
    rows = json.dumps([run.row for run in runs]).encode()
    printed = subprocess.run(command, input=rows, capture_output=True, check=True).stdout
    return np.array(json.loads(printed)) / [run.step_ms for run in runs]


def memory_ratios(runs):
    ratios = []
    for run in runs:
        found = predicted(run.job, run)
        ours = found.reserved_bytes if run.row["memory_kind"] == "reserved" else found.peak_bytes
        ratios.append(ours / 2**30 / float(run.row["peak_memory_gib"]))
    return np.array(ratios)


def megatrons_memory_ratios(runs):
    """With its 16-bit weights, fp32 gradients, and an fp32 copy of the weights in its optimizer."""
    for run in runs:
        held = predicted(updated(run.job, {"train.precision": "pure_bf16"}), run).peak_by_category
        peak = sum(held.values()) + held["gradients"] + 2 * held["optimizer_state"]
        yield peak / 2**30 / float(run.row["peak_memory_gib"])


def predicted(job, run) -> Prediction:
    return predictor.predict(job, run.profile, Prediction(overrides={}, status="ok", hardware=""))


def main() -> bool:
    everything = published.runs(published.table("steps.csv"))
    fit, verdicts, all_ratios, all_regrets = StepFit(everything), [], [], []
    for source in dict.fromkeys(run.source for run in everything):
        runs, logs = [run for run in everything if run.source == source], fit.solve(source)
        profiles = (with_values(x.profile, values_for(x.profile.name, logs)) for x in runs)
        runs = [replace(run, profile=own) for run, own in zip(runs, profiles, strict=True)]
        ours = np.array([predictor.step_ms(x.job, x.profile) / x.step_ms for x in runs])
        shipped = [run for run in everything if run.source == source]
        fitted = np.array([predictor.step_ms(x.job, x.profile) / x.step_ms for x in shipped])
        for name, ratios in (("left out", ours), ("fitted", fitted), ("peer", peers_ratios(runs))):
            lost = regrets(runs, ratios)
            print(
                f"{source}, {len(runs)} runs, {name}: {mean_error(ratios):.1f}%, and "
                f"{mean_error(scaled(ratios)):.1f}% after dividing by {np.median(ratios):.2f}; "
                + (f"{np.mean(lost):.1f}% lost in {len(lost)} choices" if lost else "no choices")
            )
        all_ratios.append(ours)
        all_regrets += regrets(runs, ours)
        if source == "torchtitan":
            verdicts.append(judge("torchtitan, % error", [mean_error(ours)], high=10))
        elif target := SCALED_TARGETS.get(source):
            verdicts.append(judge(f"{source}, scaled", [mean_error(scaled(ours))], high=target))

    verdicts.append(judge("The predicted best layout, % lost", [np.mean(all_regrets)], high=5))
    for source in ("torchtitan", "simumax"):
        ratios = memory_ratios(x for x in everything if x.source == source and x.row["memory_kind"])
        print(f"{source}: memory is {ratios.min():.2f} to {ratios.max():.2f} of the measured")
        verdicts.append(judge(f"{source}, % error in memory", [mean_error(ratios)], high=10))
    ratios = np.array([*megatrons_memory_ratios(x for x in everything if x.source == "simumax")])
    print(f"simumax, with Megatron-LM's dtypes: {mean_error(ratios):.1f}% in memory")
    for name, groups in (("unanchored", all_ratios), ("anchored", map(scaled, all_ratios))):
        # As many points from each source, so that the largest does not decide.
        pooled = [np.quantile(1 / each, np.linspace(0, 1, 200)) for each in groups]
        print(f"Range, {name}:", np.quantile(pooled, [0.1, 0.9]).round(2))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
