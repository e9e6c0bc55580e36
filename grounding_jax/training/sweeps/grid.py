"""Plans a sweep's grid search: one run per config, variant, grid point and seed."""

import itertools
import json
import logging
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from grounding_jax.config import loading as configs
from grounding_jax.config.schema import Config
from grounding_jax.errors import GroundingError
from grounding_jax.models import registry
from grounding_jax.training.logs import code_hashes, history

log = logging.getLogger(__name__)


class GridRow(NamedTuple):
    """One row of the results table: a config variant at one grid point."""

    name: str
    source: str  # The config file, or the shipped config's name.
    variant: str
    grid_values: dict[str, Any]  # This row's value for each grid field.
    config: Config
    model_class: type  # Stored per row, because two config files may register the same name.
    overridden_fields: set[str]  # The fields that a flag, the grid or the variant sets.
    directory: epath.Path


class Run(NamedTuple):
    row: GridRow
    config: Config  # The row's config, with this run's seed.
    directory: epath.Path


def plan_runs(
    config_names: Sequence[str],
    variants: Sequence[str],
    grid: Mapping[str, Sequence[Any]],
    seed_count: int,
    overrides: Mapping[str, Any],
    workdir: epath.Path,
) -> list[Run]:
    """Returns the runs of a sweep, with the seeds of each row adjacent.

    Args:
        config_names: Config files or shipped config names, each with an optional `:variant`.
        variants: The variants to run. If empty, all variants of a single config, or the base of
            each of several.
        grid: The values to try, keyed by dotted field name.
        seed_count: The number of consecutive seeds per row, starting at the config's seed.
        overrides: Config values for every run, keyed by dotted field name.
        workdir: The parent of the run directories.

    Raises:
        GroundingError: If a config is invalid, the arguments conflict, or two rows are identical.
    """
    if seed_count < 1:
        raise GroundingError("--seeds must be 1 or more")
    if "seed" in grid:
        raise GroundingError("--grid cannot vary the seed; --seeds does that")
    if conflicting_fields := grid.keys() & overrides.keys():
        raise GroundingError(f"{min(conflicting_fields)} is set both by --grid and by a flag")
    config_variants = list(_iter_variants(config_names, variants))
    is_one_config = len({source for source, _ in config_variants}) == 1
    grid_points = [
        dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
    ]
    rows = [
        _build_row(source, variant, grid_point, overrides, workdir, is_one_config)
        for source, variant in config_variants
        for grid_point in grid_points
    ]
    _check_rows_distinct(rows)
    return [
        _build_run(row, row.config.seed + offset) for row in rows for offset in range(seed_count)
    ]


def _build_run(row: GridRow, seed: int) -> Run:
    """Expands {variant} and {seed} in `init_from`, to start from another sweep's matching run."""
    init_from = row.config.init_from
    init_from = init_from and init_from.replace("{variant}", row.variant).replace(
        "{seed}", str(seed)
    )
    config = row.config.model_copy(update={"seed": seed, "init_from": init_from})
    return Run(row, config, row.directory / f"seed{seed}")


def _iter_variants(
    config_names: Sequence[str], variants: Sequence[str]
) -> Iterator[tuple[str, str]]:
    """By default, yields all variants of a single config, or the base of each of several."""
    for name in config_names:
        source, variant = configs.split_variant(name)
        if variant and variants:
            raise GroundingError(f"{name}: names its variant, so omit --variants")
        defined_variants = configs.variants_of(source) if len(config_names) == 1 else {}
        for selected_variant in (
            [variant] if variant else variants or dict.fromkeys(["base", *defined_variants])
        ):
            yield source, selected_variant


def _build_row(
    source: str,
    variant: str,
    grid_point: dict[str, Any],
    overrides: Mapping[str, Any],
    workdir: epath.Path,
    is_one_config: bool,
) -> GridRow:
    flag_values, variant_values = {**overrides, **grid_point}, {}
    if variant != "base":
        variant_values = configs.flatten_fields(configs.variants_of(source).get(variant, {}))
    config = configs.resolve_config(
        source if variant == "base" else f"{source}:{variant}", flag_values
    )
    stem, settings = Path(source).stem, [f"{field}={value}" for field, value in grid_point.items()]
    title = variant if is_one_config else f"{stem}:{variant}".removesuffix(":base")
    name = " ".join([title, *settings])
    if shadowed_fields := [
        field
        for field in variant_values
        if field in flag_values and str(flag_values[field]) != str(variant_values[field])
    ]:
        log.warning("%s: a flag overrides the variant's %s", name, ", ".join(shadowed_fields))
    directory = workdir / variant if is_one_config else workdir / stem / variant
    directory = directory.joinpath(*(urllib.parse.quote(setting, safe="=") for setting in settings))
    model_class = registry.resolve_model(config.model)[0]
    return GridRow(
        name,
        source,
        variant,
        grid_point,
        config,
        model_class,
        {*flag_values, *variant_values},
        directory,
    )


def _check_rows_distinct(rows: Sequence[GridRow]) -> None:
    row_by_directory: dict[epath.Path, GridRow] = {}
    row_by_definition: dict[str, GridRow] = {}
    for row in rows:
        if (first_row := row_by_directory.setdefault(row.directory, row)) is not row:
            raise GroundingError(
                f"{first_row.source} and {row.source} would share {first_row.directory}; "
                f"name each once, and give two files two names"
            )
        register_row_model(row)
        fields = [code_hashes.hash_model_code(row.model_class), history.flatten_config(row.config)]
        definition = json.dumps(fields, sort_keys=True)
        if (first_row := row_by_definition.setdefault(definition, row)) is not row:
            raise GroundingError(
                f"{first_row.name!r} and {row.name!r} are the same config; "
                f"omit one of them, or a flag that overrides the field in which they differ"
            )


def register_row_model(row: GridRow) -> None:
    """Registers `row.model_class` again under the row's `model.name`."""
    registry.register(row.config.model["name"])(row.model_class)
