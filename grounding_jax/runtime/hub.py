"""Downloads model snapshots from the Hugging Face Hub. Every download uses this module."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

# The pretrained models were trained on these revisions, so upstream changes must not affect them.
_PINNED_REVISIONS = {
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "facebook/sam-vit-base": "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
}
# The Hub's HTTP client passes milliseconds to `poll`, which overflows at 25 days.
_MAX_TIMEOUT_SECONDS = 24 * 3600

_REPO_NAME_PATTERN = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?")

log = logging.getLogger(__name__)


def is_repo_name(name: str) -> bool:
    """Returns whether `name` has the form `[owner/]name[@revision]`, which `./name` does not."""
    return bool(_REPO_NAME_PATTERN.fullmatch(name))


def fetch_snapshot(
    repo: str, patterns: list[str], list_missing_files: Callable[[Path], list[str]]
) -> Path:
    """Returns a local directory with the files of `repo`. A complete cached copy needs no request.

    Args:
        repo: The repository name. `owner/name@revision` pins a revision of any repository.
        patterns: Glob patterns of the files to download.
        list_missing_files: Returns the required files that a directory does not have.

    Raises:
        ConnectionError: Required files are not cached and could not be downloaded.
    """
    import huggingface_hub
    from huggingface_hub import constants, errors, utils

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))

    repo, _, requested_revision = repo.partition("@")
    revision = requested_revision or _PINNED_REVISIONS.get(repo)

    def download_snapshot(revision: str | None, *, offline: bool) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                repo, revision=revision, allow_patterns=patterns, local_files_only=offline
            )
        )

    def find_cached_snapshot(revision: str | None) -> tuple[Path | None, list[str]]:
        """Returns the cached snapshot of `revision`, or None, and the files that it lacks."""
        try:
            directory = download_snapshot(revision, offline=True)
        except errors.IncompleteSnapshotError as error:
            directory = Path(error.snapshot_path)
            tree = huggingface_hub.get_cached_repo_tree(repo, revision=revision)
            names = utils.filter_repo_objects(
                [entry.path for entry in tree], allow_patterns=patterns
            )
            return directory, [name for name in names if not (directory / name).is_file()]
        except (OSError, ValueError):
            return None, []
        return directory, list_missing_files(directory)

    snapshot_directory, missing_files = find_cached_snapshot(revision)
    if snapshot_directory and not missing_files:
        return snapshot_directory
    log.info("downloading %s, once", repo)
    try:
        snapshot_directory = download_snapshot(revision, offline=False)
    except Exception as error:  # The hub's HTTP client raises many unrelated types.
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        # The download may have added files.
        snapshot_directory, missing_files = find_cached_snapshot(revision)
    else:
        cause, missing_files = (
            "the downloaded snapshot is incomplete",
            list_missing_files(snapshot_directory),
        )
    if snapshot_directory and not missing_files:
        return snapshot_directory
    cache_status = (
        f"its cached copy lacks {', '.join(missing_files)}, which"
        if snapshot_directory
        else "it is not cached and"
    )
    raise ConnectionError(
        f"{cache_status} could not be downloaded from Hugging Face ({cause}). "
        f"Run `hf download {repo}"
        f"{f' --revision {revision}' if revision else ''}` on a machine with network access, "
        f"and copy its cache to {constants.HF_HUB_CACHE}"
    )
