"""Renders the tables of docs/results.toml and expected.toml into the manual and the model cards.

python -m benchmarks.results

The header of docs/results.toml describes its format.
"""

import datetime
import hashlib
import re
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Self

import pydantic

from grounding_jax.io import validation
from grounding_jax.training.sweeps import expected, page
from grounding_jax.training.sweeps.table import format_markdown

ROOT = Path(__file__).resolve().parents[1]
RESULTS_PATH = ROOT / "docs/results.toml"
BLOCK_PATTERN = re.compile(r"(<!-- results\.toml: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

_REFERENCE_PATTERN = re.compile(r"\{(100 - )?([^{}/]+)/([^{}/]+)/([^{}/]+)\}")
_PAGE_GLOBS = ("README.md", "docs/**/*.md", "grounding_jax/pretrained/*/README.md")
_CHECKSUM_LENGTH = 16

type Cell = pydantic.StrictStr | pydantic.StrictInt | Decimal  # Decimal keeps trailing zeros.


class Table(validation.StrictModel):
    columns: list[str]  # The first is the title of the row labels.
    rows: dict[str, list[Cell]]

    @pydantic.model_validator(mode="after")
    def _validate_row_lengths(self) -> Self:
        for label, cells in self.rows.items():
            if len(cells) != len(self.columns) - 1:
                raise ValueError(
                    f"row {label!r} has {len(cells)} cells; expected {len(self.columns) - 1}"
                )
        return self

    def format_caption(self) -> str:
        """Returns the provenance that is rendered under the table."""
        return ""


class MeasuredTable(Table):
    command: str  # Empty if none was recorded.
    data: str
    hardware: str
    date: datetime.date | None = None
    weights: dict[str, str]  # The checksum of each pretrained model that the figures depend on.

    def format_caption(self) -> str:
        command = f"`{self.command}`" if self.command else "No command was recorded"
        date = f", {self.date}" if self.date else ""
        return f"{self.data}\n{command}. {self.hardware}{date}."


class PublishedTable(Table):
    source: str

    def format_caption(self) -> str:
        return f"Published in {self.source}."


class Results(validation.StrictModel):
    measured: dict[str, MeasuredTable]
    published: dict[str, PublishedTable]
    derived: dict[str, Table]

    @property
    def tables(self) -> dict[str, Table]:
        return {**self.measured, **self.published, **self.derived}


def load_results(path: Path = RESULTS_PATH) -> Results:
    contents = tomllib.loads(path.read_text("utf-8"), parse_float=Decimal)
    return validation.parse_value(Results, contents, path.name)


def list_pages() -> list[Path]:
    return [path for pattern in _PAGE_GLOBS for path in sorted(ROOT.glob(pattern))]


def compute_checksum(model_name: str) -> str:
    """Returns the leading hex digits of the SHA-256 of a pretrained model's weights."""
    path = ROOT / "grounding_jax/pretrained" / model_name / "weights.safetensors"
    return hashlib.sha256(path.read_bytes()).hexdigest()[:_CHECKSUM_LENGTH]


def find_stale_checksums(results: Results) -> list[str]:
    """Returns a message for each recorded checksum that differs from the shipped weights'."""
    return [
        f"measured.{table_name}: measured with {model_name} {recorded}, but the shipped weights "
        f"are {actual}; measure the table again, or delete it"
        for table_name, table in results.measured.items()
        for model_name, recorded in table.weights.items()
        if recorded != (actual := compute_checksum(model_name))
    ]


def render_page(markdown: str, results: Results) -> str:
    """Returns `markdown` with the text between each pair of markers regenerated."""
    return BLOCK_PATTERN.sub(
        lambda match: f"{match[1]}\n{render_table(match[2], results)}\n\n{match[3]}",
        page.render_page(markdown),
    )


def render_table(table_name: str, results: Results) -> str:
    table = results.tables[table_name]
    if isinstance(table, MeasuredTable) and not table.rows:
        return f"Not measured with the shipped weights. The command is `{table.command}`."
    rows = [
        [_format_cell(cell, results) for cell in (label, *cells)]
        for label, cells in table.rows.items()
    ]
    return f"{format_markdown([table.columns, *rows])}\n\n{table.format_caption()}".rstrip()


def _format_cell(cell: Cell, results: Results) -> str:
    if not isinstance(cell, str):
        return f"{cell:,}"

    def resolve_reference(match: re.Match[str]) -> str:
        value = _get_cell(results, match[2], match[3], match[4])
        return _format_cell(100 - Decimal(value) if match[1] else value, results)

    return _REFERENCE_PATTERN.sub(resolve_reference, cell)


def _get_cell(results: Results, table_name: str, row_label: str, column_title: str) -> Cell:
    """Returns a cell of `results`, or a paper's score for a variant and split in expected.toml."""
    try:
        if table := results.tables.get(table_name):
            titles = [title.replace("`", "") for title in table.columns[1:]]
            return table.rows[row_label][titles.index(column_title)]
        row = expected.load_expected_tables()[table_name].rows[row_label]
        return f"{row.paper[column_title]:.2f}"
    except (KeyError, ValueError):
        raise ValueError(f"{{{table_name}/{row_label}/{column_title}}} matches no cell") from None


def main() -> None:
    results = load_results()
    if messages := find_stale_checksums(results):
        raise SystemExit("\n".join(messages))
    for path in list_pages():
        markdown = path.read_text("utf-8")
        if (rendered := render_page(markdown, results)) != markdown:
            path.write_text(rendered, "utf-8")
            print(f"updated {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
