"""Generates the commands and result tables of docs/results.md from expected.toml."""

import math
import re

from grounding_jax.training.sweeps import expected
from grounding_jax.training.sweeps.expected import Claim, ExpectedTable
from grounding_jax.training.sweeps.table import format_markdown

_BLOCK_PATTERN = re.compile(r"(<!-- expected.toml: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SIGNIFICANCE_STANDARD_ERRORS = 2  # A gain under this many standard errors is reported as noise.


def render_page(page: str) -> str:
    """Returns `page` with the text between each pair of expected.toml markers regenerated."""
    tables = expected.load_expected_tables()
    return _BLOCK_PATTERN.sub(
        lambda match: f"{match[1]}\n{_render_section(match[2], tables[match[2]])}\n\n{match[3]}",
        page,
    )


def _render_section(name: str, table: ExpectedTable) -> str:
    command = f"grounding-jax reproduce {name} --data {table.data} --workdir runs/{name}"
    paragraphs = ["\n".join(["```sh", *table.prepare, command, "```"])] if table.prepare else []
    if table.overrides:
        flags = (f"`--config.{field}={value}`" for field, value in table.overrides.items())
        paragraphs.append(f"That is a `sweep` of `{table.config}` with {', '.join(flags)}.")
    paragraphs.append(_render_results_table(table))
    unmeasured: dict[str, list[str]] = {}
    for variant, row in table.rows.items():
        if not row.ours:
            unmeasured.setdefault(row.lacks or table.lacks, []).append(f"`{variant}`")
    for missing_resource, variants in unmeasured.items():
        subject = "These rows" if len(variants) == len(table.rows) else ", ".join(variants)
        paragraphs.append(f"{subject} have not been run, for lack of {missing_resource}.")
    if table.claims:
        header = ["The paper's claim", "Rows", "Split", "Its gain", "Ours"]
        paragraphs.append(
            format_markdown([header, *(_format_claim_row(table, claim) for claim in table.claims)])
        )
    return "\n\n".join(paragraphs)


def _render_results_table(table: ExpectedTable) -> str:
    rows = table.rows.values()
    measured_columns = list({column: 0 for row in rows for column in row.ours})
    paper_splits = list({split: 0 for row in rows for split in row.paper})
    titles = [column.replace("/", ", ") for column in measured_columns] or ["Ours"]
    cells = [["Variant", *titles, *(f"Paper, {split}" for split in paper_splits)]]
    for variant, row in table.rows.items():
        measured_cells = [
            " ± ".join(f"{x:.1f}" for x in row.ours.get(column, ())) for column in measured_columns
        ]
        measured_cells = measured_cells if row.ours else ["not run", *measured_cells[1:]]
        paper_cells = [
            f"{row.paper[split]:.2f}" if split in row.paper else "" for split in paper_splits
        ]
        cells.append([f"`{variant}`", *measured_cells, *paper_cells])
    return format_markdown(cells)


def _format_claim_row(table: ExpectedTable, claim: Claim) -> list[str]:
    better, worse = (table.rows[name] for name in claim.rows)
    better_score, worse_score = better.ours[claim.split], worse.ours[claim.split]
    gain, standard_error = (
        better_score[0] - worse_score[0],
        math.hypot(better_score[-1], worse_score[-1]) / math.sqrt(table.seeds),
    )
    paper_scores = [row.paper[claim.split] for row in (better, worse) if claim.split in row.paper]
    return [
        claim.says,
        " over ".join(f"`{name}`" for name in claim.rows),
        claim.split.replace("/", ", "),
        f"{paper_scores[0] - paper_scores[1]:.1f}" if len(paper_scores) == len(claim.rows) else "",
        f"{gain:.1f}"
        + (", within noise" if abs(gain) < _SIGNIFICANCE_STANDARD_ERRORS * standard_error else ""),
    ]
