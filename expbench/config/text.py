"""Decoding text files that users supply."""

import json
from pathlib import Path

from expbench.config.errors import ConfigError

MAX_BYTES = 1 << 20


def decode_text(data: bytes | bytearray, errors: str = "strict") -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    return data.decode(json.detect_encoding(data), errors)


def read_text(file: Path, limit: int = MAX_BYTES) -> str:
    """Read a small file, and normalize its line endings."""
    try:
        with file.open("rb") as stream:
            data = stream.read(limit + 1)
        if len(data) > limit:
            raise ConfigError(f"{file} is over the {limit >> 20} MiB limit for such a file.")
        text = decode_text(data)
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text: save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
