"""Checks docs/results.toml against the shipped weights and the pages that render it."""

import pytest

from benchmarks import results
from grounding_jax.errors import GroundingError

SAMPLE = """
published = {}

[measured.accuracy]
command = "evaluate"
data = "Val."
hardware = "A CPU"
date = 2027-01-02
weights = { dga = "0123456789abcdef" }
columns = ["Split", "Count", "`dga`"]
rows.val = [1200, 80.10]

[derived.errors]
columns = ["Split", "Error", "Paper"]
rows.val = ["{100 - accuracy/val/dga}%", "{dga_refcoco/static/val}"]
"""


@pytest.fixture
def load_sample(tmp_path):
    def load_text(text=SAMPLE):
        (path := tmp_path / "results.toml").write_text(text)
        return results.load_results(path)

    return load_text


def test_figures_were_measured_with_the_shipped_weights():
    assert results.find_stale_checksums(results.load_results()) == []


@pytest.mark.parametrize(
    "path", results.list_pages(), ids=lambda path: str(path.relative_to(results.ROOT))
)
def test_rendered_tables_are_current(path):
    markdown = path.read_text("utf-8")
    assert markdown.count("<!-- end -->") == markdown.count(".toml: ")
    rendered = results.render_page(markdown, results.load_results())
    assert markdown == rendered, "run python -m benchmarks.results"


def test_every_table_is_rendered():
    markdown = "".join(path.read_text("utf-8") for path in results.list_pages())
    rendered_names = {match[2] for match in results.BLOCK_PATTERN.finditer(markdown)}
    assert rendered_names == results.load_results().tables.keys()


def test_a_checksum_of_other_weights_is_reported(load_sample):
    [message] = results.find_stale_checksums(load_sample())
    assert "measured.accuracy" in message and results.compute_checksum("dga") in message


def test_a_stale_table_is_replaced_with_its_figures_and_provenance(load_sample):
    markdown = "Before\n<!-- results.toml: accuracy -->\n| val | 1 | 2 |\n<!-- end -->\nAfter"
    assert results.render_page(markdown, load_sample()) == (
        "Before\n<!-- results.toml: accuracy -->\n\n"
        "| Split | Count | `dga` |\n| --- | --- | --- |\n| val | 1,200 | 80.10 |\n\n"
        "Val.\n`evaluate`. A CPU, 2027-01-02.\n\n<!-- end -->\nAfter"
    )


def test_references_resolve_to_cells_and_to_the_papers_scores(load_sample):
    assert results.render_table("errors", load_sample()).endswith("| val | 19.90% | 82.10 |")
    with pytest.raises(ValueError, match="accuracy/test/dga} matches no cell"):
        results.render_table("errors", load_sample(SAMPLE.replace("y/val", "y/test")))


def test_a_table_with_no_rows_is_rendered_as_not_measured(load_sample):
    sample = load_sample(SAMPLE.replace("rows.val = [1200, 80.10]", "rows = {}"))
    assert results.render_table("accuracy", sample).startswith("Not measured")


def test_a_row_of_the_wrong_length_is_rejected(load_sample):
    with pytest.raises(GroundingError, match="'val' has 1 cells; expected 2"):
        load_sample(SAMPLE.replace("1200, ", ""))
