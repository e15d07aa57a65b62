"""Every tiny model under every parallelism, verified on real ranks. Writes docs/support.md.

Exits 1 if a pair fails.
"""

import sys
import tempfile
from pathlib import Path

import expbench
from expbench.config.sources import BUILT_IN

PAGE = Path(__file__).parents[1] / "docs/support.md"
NEED_A_NAME = {"custom", "hf", "timm", "torchbench"}
PARALLELISMS = "single,ddp,zero1,fsdp,hsdp,fsdp1,simple_fsdp,tp,pp,fsdp_tp,fsdp_pp,3d"
QUICK = "model.size=tiny verify=true repeats=1 profiler=none train.warmup=1 train.steps=1"


def cell(result: expbench.Result) -> str:
    if result.status != "ok":
        return "-" if result.status == "skipped" else f"**{result.status}**"
    return f"{result.verification.max_grad_error:.0e}".replace("e-0", "e-").replace("0e+00", "0")


def page(rows: dict[str, list[expbench.Result]]) -> str:
    first = rows["llama"]
    table = [
        ["model", *(f"`{name}`" for name in PARALLELISMS.split(","))],
        ["---"] * (len(first) + 1),
        ["ranks", *(str(result.config["world_size"]) for result in first)],
        *([f"`{model}`", *map(cell, results)] for model, results in rows.items()),
    ]
    skipped = (r for results in rows.values() for r in results if r.status == "skipped")
    reasons = {r.error.message.replace(r.config["model"]["name"], "NAME") for r in skipped}
    machine = first[0].environment
    lines = [
        "# Support table\n",
        "`make matrix` writes this page. A figure means that the pair passed",
        "[verification](verification.md) at `model.size=tiny`, and is its largest gradient error.",
        f"The ranks ran on {machine.device} over {machine.backend}, with torch "
        f"{machine.versions['torch']}.\n",
        *(f"| {' | '.join(row)} |" for row in table),
        "\nA dash is a pair that is skipped before launch:\n",
        *(f"- {reason}" for reason in sorted(reasons)),
    ]
    return "\n".join(lines) + "\n"


def main() -> int:
    models = sorted({file.stem for file in (BUILT_IN / "model").iterdir()} - NEED_A_NAME)
    with tempfile.TemporaryDirectory() as folder:
        pairs = f"model={','.join(models)}", f"parallelism={PARALLELISMS}"
        results = expbench.run([*pairs, *QUICK.split(), f"hydra.sweep.dir='{folder}'"])
    rows = {model: [r for r in results if r.overrides["model"] == model] for model in models}
    PAGE.write_text(page(rows))
    return int(any(result.status not in ("ok", "skipped") for result in results))


if __name__ == "__main__":
    sys.exit(main())
