"""`OutputDirectory`, on a local disk and with the operations that a bucket has."""

import pytest

from grounding_jax.errors import GroundingError
from grounding_jax.io import outputs
from grounding_jax.io.ownership import OutputDirectory


@pytest.fixture(params=["local", "bucket"])
def root(request, tmp_path, monkeypatch):
    if request.param == "bucket":
        monkeypatch.setattr(outputs, "is_remote", lambda path: str(tmp_path) in str(path))
    return tmp_path


def commit_contents(root, contents, owner="test"):
    with OutputDirectory(root, owner).stage_files(remove_others=True) as staging_directory:
        for name, content in contents.items():
            (staging_directory / name).write_text(content)


def read_contents(root):
    return {path.name: path.read_text() for path in root.glob("[!.]*")}


def test_a_conflict_changes_no_file(root):
    commit_contents(root, {"a": "1", "b": "1"})
    (root / "b").write_text("edited")
    for contents in ({"a": "2", "b": "2"}, {"a": "2"}):
        with pytest.raises(GroundingError, match="b: was modified"):
            commit_contents(root, contents)
    assert read_contents(root) == {"a": "1", "b": "edited"}


def test_identical_foreign_files_and_files_of_another_owner_are_preserved(root):
    (root / "foreign").write_text("1")
    commit_contents(root, {"other": "1"}, "other")
    commit_contents(root, {"foreign": "1", "a": "1"})
    commit_contents(root, {"b": "2"})
    assert read_contents(root) == {"foreign": "1", "other": "1", "b": "2"}


def test_shards_share_ownership_and_a_truncated_manifest_line_is_skipped(root):
    OutputDirectory(root, "test", (1, 2)).write_bytes("a", b"1")
    with (root / ".grounding-jax-test-1.manifest").open("a") as file:
        file.write('\n["b", "12')
    OutputDirectory(root, "test", (1, 2)).write_bytes("c", b"1")
    commit_contents(root, {"a": "2"})
    assert read_contents(root) == {"a": "2"}


def test_a_file_at_a_parent_path_is_rejected(tmp_path):
    (tmp_path / "images").write_text("mine")
    with pytest.raises(GroundingError, match="images: is a file"):
        OutputDirectory(tmp_path, "test").write_bytes("images/train/a.jpg", b"1")
    assert [path.name for path in tmp_path.iterdir()] == ["images"]
