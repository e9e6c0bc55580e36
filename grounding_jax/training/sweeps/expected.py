"""Loads the expected results of the papers' ablations, and compares new runs with them."""

import math
import statistics
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import pydantic

from grounding_jax.data.store import Dataset, Split
from grounding_jax.errors import GroundingError
from grounding_jax.io import files, validation

EXPECTED_RESULTS_PATH = Path(__file__).with_name("expected.toml")

# The standard deviation is estimated from only a few seeds, and a table has a dozen results or
# more, so the usual two or three standard errors would often reject a correct run.
_TOLERANCE_STANDARD_ERRORS = 4
_ROUNDING_TOLERANCE = 0.05  # The expected results are rounded to one decimal place.


class ExpectedRow(validation.StrictModel):
    paper: dict[str, float] = pydantic.Field(default_factory=dict)  # By split, in percent.
    # A mean and a standard deviation for each split, and for any subset, such as "test/no hop".
    ours: dict[str, tuple[float, float] | tuple[float]] = pydantic.Field(default_factory=dict)
    lacks: str = ""  # What is missing to run this row, if the table's `lacks` does not cover it.


class Claim(validation.StrictModel):
    says: str
    rows: tuple[str, str]  # The first should score higher than the second.
    split: str


class ExpectedTable(validation.StrictModel):
    config: str
    overrides: dict[str, Any] = pydantic.Field(default_factory=dict)  # By config field.
    splits: list[str]
    seeds: pydantic.PositiveInt = 3
    prepare: Sequence[str] = ()  # The commands that create `data`.
    data: str = "DATA"
    # The image and phrase counts of each split, which identify the data.
    photos: dict[str, int] = pydantic.Field(default_factory=dict)
    phrases: dict[str, int] = pydantic.Field(default_factory=dict)
    lacks: str = ""
    rows: dict[str, ExpectedRow]
    claims: Sequence[Claim] = ()

    @pydantic.model_validator(mode="after")
    def _validate_rows(self) -> Self:
        for name, row in self.rows.items():
            if row.ours and any(len(row.ours.get(split, ())) < 2 for split in self.splits):
                raise ValueError(f"rows.{name}: needs a mean and a standard deviation per split")
            if not (row.ours or row.lacks or self.lacks):
                raise ValueError(f"rows.{name}: has no result in `ours` and no reason in `lacks`")
        return self

    @property
    def measured_variants(self) -> list[str]:
        return [name for name, row in self.rows.items() if row.ours]

    def compute_tolerance(self, variant: str, split: str, seed_count: int) -> float:
        """Returns the allowed difference from the expected mean, in percentage points.

        `seed_count` is the number of new runs. A row's standard deviation comes from few seeds and
        may be small by chance, so the median over the rows for `split` is its lower bound.
        """
        deviations = {name: self.rows[name].ours[split][-1] for name in self.measured_variants}
        deviation = max(deviations[variant], statistics.median(deviations.values()))
        return (
            _TOLERANCE_STANDARD_ERRORS * deviation * math.sqrt(1 / seed_count + 1 / self.seeds)
            + _ROUNDING_TOLERANCE
        )

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raises `GroundingError` if `dataset` differs in size from the table's data.

        On other data, a difference in accuracy would not indicate a bug.
        """
        for split_name in self.photos | self.phrases:
            outlines = list(Split([dataset], split_name).iter_outlines())
            phrases = (p for outline in outlines for s in outline.sentences for p in s.phrases)
            actual_counts = {
                "images": len(outlines),
                "phrases": sum(bool(p.boxes) for p in phrases),
            }
            for unit, expected_counts in [("images", self.photos), ("phrases", self.phrases)]:
                if expected_counts.get(split_name, actual_counts[unit]) != actual_counts[unit]:
                    raise GroundingError(
                        f"{dataset.directory}: has {actual_counts[unit]:,} {unit} in {split_name}, "
                        f"and the expected results were measured with "
                        f"{expected_counts[split_name]:,}; on other data, use `sweep`"
                    )


class Comparison(NamedTuple):
    variant: str
    split: str
    expected: float | None  # None for a row that has never been run.
    tolerance: float | None
    actual: float | None  # None if every seed failed.

    @property
    def status(self) -> str:
        if self.actual is None:
            return "failed"
        if self.expected is None or self.tolerance is None:
            return "new"
        difference = self.actual - self.expected
        return (
            "agrees"
            if abs(difference) <= self.tolerance
            else "too high"
            if difference > 0
            else "too low"
        )


def load_expected_tables(path: Path = EXPECTED_RESULTS_PATH) -> dict[str, ExpectedTable]:
    try:
        tables = tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise GroundingError(f"{path}: not TOML ({error})") from None
    return {
        name: validation.parse_value(ExpectedTable, x, f"{path}: {name}")
        for name, x in tables.items()
    }


def compare_results(table: ExpectedTable, summaries: Sequence[dict[str, Any]]) -> list[Comparison]:
    """Compares each summary of a sweep with its row in `table`, on each split."""
    comparisons = []
    for summary in summaries:
        variant = summary["variant"]
        for split, scores in summary["splits"].items():
            seed_count = sum(accuracy is not None for accuracy in scores["accuracies"])
            actual, expected, tolerance = 100 * scores["mean"] if seed_count else None, None, None
            if expected_scores := table.rows[variant].ours:
                expected, tolerance = (
                    expected_scores[split][0],
                    table.compute_tolerance(variant, split, seed_count or 1),
                )
            comparisons.append(Comparison(variant, split, expected, tolerance, actual))
    return comparisons
