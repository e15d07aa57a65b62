"""Telling a user's own code from libraries, by a file's name alone: it may be another machine's."""

import re

_TORCH = re.compile(
    r"(^|/)torch/(_\w+(/|\.py)|(nn|optim|autograd|distributed|utils|cuda|amp|fx|multiprocessing)/"
    r"|(functional|serialization|storage|overrides)\.py)"
    r"|/torchinductor_|^<(?!stdin|string|ipython)"
)
_STANDARD_LIBRARY = re.compile(
    r"/lib(64)?/python\d[\d.]*t?/(?!(site|dist)-packages/)|/Lib/(?!site)"
)
# The second is the recorder's copy, in the folder of a watched run.
_EXPBENCH = re.compile(
    r"/(expbench|recorder/[0-9a-f]{12})/(compat|launch|measure|script|system|train|watch)/"
    r"|/expbench/models/workload\.py"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/|/bin/[\w-]+$|/expbench/models/")


def is_framework(file: str) -> bool:
    """Whether it is part of torch, Python or expbench, whose lines say little about a model."""
    file = file.replace("\\", "/")
    return any(pattern.search(file) for pattern in (_TORCH, _STANDARD_LIBRARY, _EXPBENCH))


def is_users(file: str) -> bool:
    return not (is_framework(file) or _INSTALLED.search(file.replace("\\", "/")))
