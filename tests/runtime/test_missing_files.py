"""Errors for a mistyped path and for an incomplete Hugging Face cache."""

import huggingface_hub.constants
import pytest

from grounding_jax import GroundingError, models
from grounding_jax.encoders import loading
from grounding_jax.text.parser import parser
from tests.runtime.test_download import COMMIT, REPO
from tests.runtime.test_download import hub as hub

resolve_encoder = loading.resolve_directory.__wrapped__


@pytest.mark.parametrize("load", [resolve_encoder, models.load, parser.load_parser])
@pytest.mark.parametrize("path", ["./my/typo", "../typo", "my/nested/typo", "{}/typo"])
def test_mistyped_path_is_no_such_directory(load, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = path.format(tmp_path)
    with pytest.raises(GroundingError) as error:
        load(path)
    assert f"{path}: no such directory" in str(error.value)
    assert "hf download" not in str(error.value)


@pytest.mark.parametrize(
    ("load", "file_name"), [(models.load, "inventory.json"), (parser.load_parser, "parser.json")]
)
def test_error_names_file_missing_from_directory(load, file_name, tmp_path):
    with pytest.raises(GroundingError, match=f"has no {file_name}"):
        load(str(tmp_path))


@pytest.mark.parametrize(
    ("load", "file_name"),
    [(resolve_encoder, "special_tokens_map.json"), (models.load, "weights.safetensors")],
)
def test_offline_error_names_file_missing_from_cache(hub, load, file_name, monkeypatch):
    hub.fault = None
    hub.files |= {"special_tokens_map.json": b"{}", "inventory.json": b"{ }"}
    hub.files["weights.safetensors"] = b"weights"
    directory = resolve_encoder(REPO)
    huggingface_hub.snapshot_download(REPO)
    (directory / file_name).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(GroundingError, match=f"its cached copy lacks {file_name}, which"):
        load(REPO)


def test_other_cached_revision_does_not_replace_pinned_revision(hub, tmp_path, monkeypatch):
    hub.fault, pinned_repo = None, "microsoft/resnet-50"
    assert resolve_encoder(f"{pinned_repo}@main").name == COMMIT
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(GroundingError, match=f"hf download {pinned_repo} --revision 34c2154c"):
        resolve_encoder(pinned_repo)
