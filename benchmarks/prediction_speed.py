"""What a prediction of Llama 70B costs, and that it does not grow with the world size."""

import json
import sys

from measuring import judge, run

JOB = "model.size=70b parallelism=fsdp_tp parallelism.tp=8 hardware=h100 train.precision=bf16"
JOB += " predict.fixes_s=0"  # on few GPUs it does not fit
TIMED = """
import sys, time, expbench, expbench.prediction.predictor, expbench.prediction.command
started = time.perf_counter()
(job,) = expbench.predict(sys.argv[1])
assert job.status == "ok", job.error
print(time.perf_counter() - started)
"""


def predicting(ranks: int) -> tuple[float, float]:
    """Seconds after import, and peak MiB, in a fresh process."""
    done = run(sys.executable, "-c", TIMED, f"{JOB} world_size={ranks}")
    return json.loads(done.output.splitlines()[-1]), done.peak_mib


def main() -> bool:
    rounds = [[predicting(ranks) for ranks in (16, 1024, 65536)] for _ in range(3)]
    return all(
        [
            judge("Seconds for 1,024 GPUs", [middle[0] for _, middle, _ in rounds], high=2),
            judge("Peak MiB", [middle[1] for _, middle, _ in rounds], high=1e9 / 2**20),
            judge("65,536 GPUs over 16", [most[0] / few[0] for few, _, most in rounds], high=1.2),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
