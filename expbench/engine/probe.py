"""Answers, as JSON, what only torch knows. A process of its own, so that no other touches a GPU.

python -m expbench.engine.probe accelerators
python -m expbench.engine.probe backends [FACTORY]
"""

import json
import sys
from contextlib import redirect_stdout, suppress

import torch

from expbench.config.references import load_reference


def accelerators() -> tuple[str | None, int]:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type not in ("cuda", "xpu"):  # MPS has no collectives
        return None, 0
    return device.type, torch.accelerator.device_count()


def backends(factory: str | None = None) -> list[str]:
    if factory:  # a user's module may register a backend as it is imported
        with suppress(Exception):
            load_reference(factory)
    return torch.compiler.list_backends(exclude_tags=())


if __name__ == "__main__":
    question, *arguments = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        answer = accelerators() if question == "accelerators" else backends(*arguments)
    print(json.dumps(answer))
