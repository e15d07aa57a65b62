"""Reading a pickle that anyone may have written: it is data, and never runs code."""

import io
import pickle
from typing import IO, Any, NoReturn


class Unreadable(Exception):
    """Its message completes a sentence that begins with the file's name."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        what = f"{module}.{name}"[:80]
        raise Unreadable(f"is a pickle that refers to code ({what!r}), which is never loaded")


def load_plain_pickle(data: bytes | IO[bytes]) -> Any:
    """Accepts only containers, strings and numbers. Call it under `untrusted.read_each`."""
    try:
        return _PlainUnpickler(io.BytesIO(data) if isinstance(data, bytes) else data).load()
    except (Unreadable, MemoryError):
        raise
    except Exception:  # damage shows as almost any kind of error
        raise Unreadable("is cut short or damaged") from None
