from pathlib import Path

import pytest

from envs.files import open_atomic


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    path = Path("file")
    with open_atomic(path) as file:
        file.write(b"old")
    with pytest.raises(OSError, match="disk full"), open_atomic(path) as file:
        file.write(b"new")
        raise OSError("disk full")
    assert path.read_bytes() == b"old"
    assert list(Path().iterdir()) == [path]
