"""The error on published runs, with each source left out of the fit, beside llm-analysis.

An argument, such as 150, takes at most that many runs of each source, which is much quicker.
"""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import published
from measuring import HERE, PEERS, judge
from prediction_fit import RUNS_OF_A_SOURCE, StepFit, predictor, values_for, with_values

from expbench import Prediction

TARGETS = {"torchtitan": 10, "torchao": 10, "fms": 10}
SCALED_TARGETS = {"mpt": 10, "vtrain": 15, "playbook": 18}
MEMORY_TARGETS = {"fms": 5, "simumax": 5, "torchtitan": 10, "torchao": None}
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


def time_ratios(runs):
    return np.array([predictor.step_ms(run.job, run.profile) / run.step_ms for run in runs])


def predicted(run) -> Prediction:
    blank = Prediction(overrides={}, status="ok", hardware="")
    return predictor.predict(run.job, run.profile, blank)


def left_out(runs, fit):
    """The runs of one source, with profiles that were fitted without it."""
    logs = fit.solve(runs[0].source)
    return [
        replace(run, profile=with_values(run.profile, values_for(run.profile.name, logs)))
        for run in runs
    ]


def describe(title: str, runs, ratios) -> None:
    lost = regrets(runs, ratios)
    print(
        f"{title}, {len(runs)} runs: {mean_error(ratios):.1f}%, and "
        f"{mean_error(scaled(ratios)):.1f}% after dividing by {np.median(ratios):.2f}; "
        + (f"{np.mean(lost):.1f}% lost in {len(lost)} choices" if lost else "no choices")
    )


def judge_times(everything) -> list[bool]:
    timed, fit = [run for run in everything if run.step_ms], StepFit(everything)
    verdicts, by_source, all_regrets, mixtures = [], [], [], []
    for source in dict.fromkeys(run.source for run in timed):
        runs = [run for run in timed if run.source == source]
        ours = time_ratios(left_out(runs, fit))
        describe(f"{source}, left out", runs, ours)
        describe(f"{source}, fitted", runs, time_ratios(runs))
        if source == "torchao":
            for gpu in dict.fromkeys(run.row["gpu"] for run in runs):
                own = ours[[run.row["gpu"] == gpu for run in runs]]
                print(f"  left out, on {gpu}: {own.min():.2f} to {own.max():.2f} of the measured")
        # llm-analysis knows only the columns of steps.csv.
        if (plain := [run for run in runs if not run.row["model"]]) and PEERS.exists():
            describe(f"{source}, llm-analysis", plain, peers_ratios(plain))
        by_source.append(ours)
        all_regrets += regrets(runs, ours)
        if target := TARGETS.get(source):
            verdicts.append(judge(f"{source}, % error", [mean_error(ours)], high=target))
        if target := SCALED_TARGETS.get(source):
            verdicts.append(judge(f"{source}, scaled", [mean_error(scaled(ours))], high=target))
        if len(own := ours[[run.is_mixture for run in runs]]) > 1:
            describe(f"{source}'s mixtures, left out", [x for x in runs if x.is_mixture], own)
            mixtures += [*scaled(own)]
    verdicts.append(judge("Mixtures, scaled", [mean_error(np.array(mixtures))], high=15))
    print(f"The layout that is predicted best is chosen {len(all_regrets)} times")
    verdicts.append(judge("The predicted best layout, % lost", [np.mean(all_regrets)], high=5))
    # As many points from each source, so that the largest does not decide.
    large = [ratios for ratios in by_source if len(ratios) >= RUNS_OF_A_SOURCE]
    for name, groups in (("unanchored", large), ("anchored", map(scaled, large))):
        pooled = [np.quantile(1 / each, np.linspace(0, 1, 200)) for each in groups]
        print(f"Range, {name}:", np.quantile(pooled, [0.1, 0.9]).round(2))
    return verdicts


def memory_ratio(run) -> float:
    found = predicted(run)
    ours = found.reserved_bytes if run.row["memory_kind"] == "reserved" else found.peak_bytes
    return ours / 2**30 / float(run.row["peak_memory_gib"])


def judge_memory(everything) -> list[bool]:
    """Nothing about memory is fitted, so every run is left out of the fit."""
    verdicts = []
    for source, target in MEMORY_TARGETS.items():
        runs = [x for x in everything if x.source == source and x.row["peak_memory_gib"]]
        ratios = np.array([memory_ratio(run) for run in runs])
        print(
            f"{source}, {len(runs)} runs: {runs[0].row['memory_kind']} memory is "
            f"{ratios.min():.2f} to {ratios.max():.2f} of the measured, {mean_error(ratios):.1f}%"
        )
        if target:
            verdicts.append(judge(f"{source}, % in memory", [mean_error(ratios)], high=target))
    known = [run for run in everything if run.row["oom"]]
    right = sum(predicted(run).fits == (run.row["oom"] == "false") for run in known)
    return [*verdicts, judge(f"Fits or not, right of {len(known)}", [right], low=19)]


def main() -> bool:
    rows = published.rows()
    everything = published.runs(published.thinned(rows, int(sys.argv[1])) if sys.argv[1:] else rows)
    return all([*judge_memory(everything), *judge_times(everything)])


if __name__ == "__main__":
    sys.exit(not main())
