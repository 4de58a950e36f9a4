import pytest

from firmflow.errors import InputError
from firmflow.files.atomic import open_atomically


def test_failure_preserves_existing_file_and_removes_temporary_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), open_atomically(path) as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_new_file_has_default_permissions(tmp_path):
    (reference := tmp_path / "reference").touch()
    with open_atomically(path := tmp_path / "new" / "a.txt") as file:
        file.write(b"new")
        assert not path.exists()
    assert (path.read_text(), path.stat().st_mode) == ("new", reference.stat().st_mode)


def test_symlink_and_target_permissions_are_preserved(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with open_atomically(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), target.read_text(), target.stat().st_mode & 0o777) == (True, "new", 0o600)


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "is a directory"), ("file/a.png", "not a writable directory")]
)
def test_unwritable_path_is_rejected(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause), open_atomically(tmp_path / name):
        pass
