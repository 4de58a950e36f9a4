"""Exclusive access to an output path."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from firmflow.errors import InputError
from firmflow.files.atomic import open_atomically
from firmflow.files.locks import lock_output


def write_file(path):
    with open_atomically(path) as file:
        file.write(b"content")


def test_lock_is_reentrant_and_excludes_other_threads_through_links(tmp_path):
    path = tmp_path / "a.txt"
    (link := tmp_path / "link").symlink_to(path)
    with ThreadPoolExecutor(1) as executor:
        with lock_output(path):
            write_file(path)
            with pytest.raises(InputError, match="Another run is writing"):
                executor.submit(write_file, link).result()
        executor.submit(write_file, link).result()
    assert set(tmp_path.iterdir()) == {path, link}
