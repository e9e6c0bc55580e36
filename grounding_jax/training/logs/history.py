"""Run provenance in data.json: the initial data, code and packages, and every later change."""

import importlib.metadata
import logging
import platform
from collections.abc import Sequence
from typing import Any

import pydantic
from etils import epath

from grounding_jax.config.migrations import FORMAT_VERSION
from grounding_jax.config.schema import Config, flatten_fields
from grounding_jax.data import mixture
from grounding_jax.data.store import Dataset
from grounding_jax.errors import GroundingError
from grounding_jax.io import files, validation
from grounding_jax.models import registry
from grounding_jax.models.spec import CONFIG_FILE, METADATA_FILE, ModelSpec
from grounding_jax.runtime import checkpoints, hosts
from grounding_jax.training.logs import code_hashes, sources
from grounding_jax.training.logs.directory import HISTORY_FILE, open_run_directory
from grounding_jax.version import __version__

FILE = HISTORY_FILE
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")
_MAX_LISTED_NAMES = 4  # The limit on changed names in a one-line message.

Settings = dict[str, Any]  # Keyed by dotted name.

log = logging.getLogger(__name__)


class Change(validation.StrictModel):
    step: int  # The new value applies to the steps after this one.
    field: str  # A config field, `code.DEFINITION` or `packages.NAME`.
    before: Any
    after: Any


class RunRecord(validation.StrictModel):
    fingerprints: list[str]
    names: Sequence[str] = ()  # Dataset names in the metrics. They persist if the data moves.
    packages: dict[str, str]
    code: dict[str, str] | None = None  # None if the run predates code hashing.
    code_hash_version: int = 1
    # The hash of the state structure of an optimizer passed to `train`.
    custom_optimizer: str | None = None
    source_checksums: dict[str, str] = pydantic.Field(default_factory=dict)  # By config field.
    changes: Sequence[Change] = ()

    def list_code_changes(self, model_class: type) -> list[str]:
        """Returns the definitions in the model's code that changed during or after training."""
        if not self.can_compare_code:
            return []
        changed_in_training = {
            x.field[len("code.") :] for x in self.changes if x.field.startswith("code.")
        }
        return sorted(
            changed_in_training
            | diff_settings(self.code or {}, code_hashes.hash_model_code(model_class)).keys()
        )

    @property
    def can_compare_code(self) -> bool:
        """Whether the stored hashes are comparable: bytecode varies by Python minor version."""
        python = self.packages.get("python", "").split(".")[:2]
        return (
            self.code is not None
            and self.code_hash_version == code_hashes.HASH_VERSION
            and python == list(platform.python_version_tuple()[:2])
        )


def get_latest_step(run_directory: epath.Path) -> int:
    """Returns the latest checkpoint's step, or 0 if the run has no saved progress."""
    return max(checkpoints.list_finalized_steps(run_directory), default=0)


def load_run_record(run_directory: epath.Path) -> RunRecord:
    """Returns the run's record, without changes whose steps no checkpoint includes."""
    record, latest_step = _load_stored_record(run_directory), get_latest_step(run_directory)
    return record.model_copy(
        update={"changes": [x for x in record.changes if x.step < latest_step]}
    )


def fill_model_defaults(config: Config) -> Config:
    """Returns `config` with its `model` fields validated and their defaults filled in."""
    fields = {
        "name": config.model.get("name"),
        **registry.resolve_model(config.model)[1].model_dump(),
    }
    return config.model_copy(update={"model": fields})


def flatten_config(config: Config) -> Settings:
    return flatten_fields(fill_model_defaults(config).model_dump(mode="json"))


def diff_settings(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """Returns the old and new values of each setting that differs. A missing value is None."""
    pairs = {name: (old.get(name), new.get(name)) for name in new | old}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def describe_code_changes(run_directory: epath.Path, model_class: type) -> str | None:
    """Returns a message naming the code that differs from the run's, or None if none does."""
    if not (run_directory / FILE).exists() or not (
        changed_names := load_run_record(run_directory).list_code_changes(model_class)
    ):
        return None
    suffix = (
        f" and {len(changed_names) - _MAX_LISTED_NAMES} more"
        if len(changed_names) > _MAX_LISTED_NAMES
        else ""
    )
    return (
        f"{run_directory}: was trained with other code for "
        f"{', '.join(changed_names[:_MAX_LISTED_NAMES])}{suffix}"
    )


class RunHistory:
    """Keeps data.json and config.json consistent with what was run. Only the first host writes."""

    def __init__(
        self,
        run_directory: epath.Path,
        spec: ModelSpec,
        datasets: Sequence[Dataset],
        optimizer_hash: str | None,
    ) -> None:
        """Checks that the run can resume with this data and optimizer. Writes nothing."""
        self._run_directory, self._spec, self._is_spec_saved = run_directory, spec, False
        packages = {"grounding-jax": __version__, "python": platform.python_version()}
        self._record = self._current_record = RunRecord(
            fingerprints=[dataset.fingerprint for dataset in datasets],
            names=mixture.get_dataset_names(datasets),
            packages=packages | {name: importlib.metadata.version(name) for name in _PACKAGES},
            code=code_hashes.hash_model_code(spec.model_class),
            code_hash_version=code_hashes.HASH_VERSION,
            custom_optimizer=optimizer_hash,
        )
        self._stored_config = (
            ModelSpec.load(run_directory).config if get_latest_step(run_directory) else None
        )
        if self._stored_config:
            self._record = _load_stored_record(run_directory)
            _check_resumable(run_directory, self._record, self._current_record)
        self._directory = open_run_directory(
            run_directory, has_checkpoint=bool(self._stored_config)
        )
        self.dataset_names = self._record.names or self._current_record.names

    def initialize_run(self) -> None:
        """Writes a new run's record and spec, which mark the directory as a run directory."""
        hosts.wait_for_hosts()  # Wait until all hosts have read the run directory.
        if not self._stored_config:
            if hosts.is_first_host():  # Any such files are from an attempt with no checkpoint.
                self._directory.remove_files([CONFIG_FILE, METADATA_FILE])
            checksums = sources.compute_checksums(self._spec.config)
            self._save_record(self._record.model_copy(update={"source_checksums": checksums}))
            self.save_spec()
        hosts.wait_for_hosts()  # Wait until the run directory is written.

    def record_resume(self, step: int) -> None:
        """Records the changes to config, code and packages that take effect after `step`."""
        if not self._stored_config:
            return
        record, new_changes = self._record, self._compute_changes(step)
        for change in new_changes:
            if change.field.startswith("code."):
                log.warning(
                    "the code of %s is not that of the first %d steps", change.field[5:], step
                )
            else:
                log.info("%s changes from %s to %s", change.field, change.before, change.after)
        changes = [*(change for change in record.changes if change.step < step), *new_changes]
        updated_fields: dict[str, Any] = {"names": self.dataset_names}
        if record.code is None:
            updated_fields |= {
                "code": self._current_record.code,
                "code_hash_version": code_hashes.HASH_VERSION,
            }
        self._save_record(record.model_copy(update=updated_fields | {"changes": changes}))

    def save_spec(self) -> None:
        """Writes the spec once. A resumed run does so only when it has new weights to save."""
        if hosts.is_first_host() and not self._is_spec_saved:
            with self._directory.stage_files(last=CONFIG_FILE) as staging_directory:
                self._spec.save(staging_directory)
        self._is_spec_saved = True

    def warn_unapplied_changes(self, step: int) -> None:
        if fields := [
            x.field for x in self._compute_changes(step) if not x.field.startswith("packages.")
        ]:
            log.warning(
                "%s: is finished, so nothing was trained with the change to %s, and it is not "
                "recorded; raise train.steps, or choose another --workdir",
                *(self._run_directory, ", ".join(fields[:_MAX_LISTED_NAMES])),
            )

    def _compute_changes(self, step: int) -> list[Change]:
        """Compares the current settings with those that produced the checkpoint at `step`."""
        record = self._record
        previous_settings = flatten_config(
            self._stored_config or self._spec.config
        ) | _flatten_environment(record)
        previous_settings |= {x.field: x.before for x in reversed(record.changes) if x.step >= step}
        previous_settings |= {x.field: x.after for x in record.changes if x.step < step}
        current_settings = flatten_config(self._spec.config) | _flatten_environment(
            self._current_record
        )
        return [
            Change(step=step, field=field, before=before, after=after)
            for field, (before, after) in diff_settings(previous_settings, current_settings).items()
            if record.can_compare_code or not field.startswith("code.")
            if before is not None or not field.startswith("packages.")  # Skip unrecorded packages.
        ]

    def _save_record(self, record: RunRecord) -> None:
        if hosts.is_first_host():
            fields = record.model_dump(mode="json")
            with self._directory.stage_file(FILE) as path:
                files.write_json(path, {"format_version": FORMAT_VERSION, **fields})


def _load_stored_record(run_directory: epath.Path) -> RunRecord:
    _, fields = files.read_versioned_json(run_directory / FILE, FORMAT_VERSION)
    return validation.parse_value(RunRecord, fields, str(run_directory / FILE))


def _flatten_environment(record: RunRecord) -> Settings:
    return flatten_fields({"code": record.code or {}, "packages": record.packages})


def _check_resumable(
    run_directory: epath.Path, stored_record: RunRecord, current_record: RunRecord
) -> None:
    advice = f"another --workdir, with --config.init_from={run_directory} to start from its weights"
    if stored_record.fingerprints != current_record.fingerprints:
        raise GroundingError(f"{run_directory}: was trained on other data; choose {advice}")
    if stored_record.custom_optimizer != current_record.custom_optimizer:
        optimizer_description = (
            "an optimizer given to `train`"
            if stored_record.custom_optimizer
            else "config.optimizer"
        )
        raise GroundingError(
            f"{run_directory}: was trained with {optimizer_description}, "
            f"and this one has a different state structure; "
            f"resume with that optimizer, or choose {advice}"
        )
