"""The names of GPU kernels, without what all of torch's have in common."""

import re

_NOISE = re.compile(r"^void |\(anonymous namespace\)::|\b(at::native|at::cuda|at|c10|std)::")


def readable(name: str) -> str:
    return _NOISE.sub("", name)
