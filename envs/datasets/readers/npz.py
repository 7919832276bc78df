"""Reads NumPy's .npz archives, and never unpickles."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from envs.datasets.logs import RawLog
from envs.datasets.readers.arrays import LazyArray, read_arrays
from envs.datasets.settings import Settings


def open_member(archive: zipfile.ZipFile, member_name: str) -> LazyArray:
    with archive.open(member_name) as member:
        is_version_1 = npy_format.read_magic(member) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        shape, _, dtype = read_header(member)

    def read_array() -> np.ndarray:
        with archive.open(member_name) as member:
            return npy_format.read_array(member, allow_pickle=False)

    return LazyArray(shape, dtype, read_array)


def read_log(path: Path, settings: Settings) -> RawLog:
    try:
        with zipfile.ZipFile(path) as archive:
            member_names = [name for name in archive.namelist() if name.endswith(".npy")]
            arrays = {name.removesuffix(".npy"): open_member(archive, name) for name in member_names}
            return read_arrays(arrays, settings)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"the file is cut off, damaged or not .npz ({error})") from error
