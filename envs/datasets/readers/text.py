"""Reads text files, which may be compressed."""

import gzip
import zlib
from pathlib import Path

from envs.datasets.memory import check_memory

ENCODINGS = ["utf-8", "windows-1252"]  # In order of preference. A byte-order mark, as of UTF-16, overrides them.
BYTES_PER_VALUE = 3  # Text is held several times over, so this many bytes cost as much as one loaded number.
READ_BLOCK_SIZE = 2**26


def decode_text(data: bytes) -> str:
    from bs4 import UnicodeDammit

    return UnicodeDammit(data, user_encodings=ENCODINGS).unicode_markup or ""


def decompress_file(path: Path) -> bytes:
    """Gzip does not declare the size reliably, so memory is checked after each block."""
    data = bytearray()
    try:
        with gzip.open(path) as file:
            while block := file.read(READ_BLOCK_SIZE):
                data += block
                check_memory(path.name, len(data) // BYTES_PER_VALUE)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"the file is cut off, damaged or not gzip ({error})") from error
    return bytes(data)


def read_as_utf8(path: Path) -> bytes:
    check_memory(path.name, path.stat().st_size // BYTES_PER_VALUE)
    data = decompress_file(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    return data if data.isascii() else decode_text(data).encode()  # ASCII is UTF-8 as it stands.
