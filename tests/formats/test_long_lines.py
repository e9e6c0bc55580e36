"""An over-long line of an annotation file is one error among the others."""

from grounding_jax.formats import annotations
from tests.conftest import run_cli


def test_check_reports_errors_around_over_long_line(tmp_path, monkeypatch):
    monkeypatch.setattr(annotations, "_MAX_LINE_CHARACTERS", 50)
    lines = ["{broken", "x" * 175, "y" * 50, '{"sentences": 3}', "z" * 60]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    result = run_cli("check", path)
    output = " ".join((result.stdout + result.stderr).split())
    assert result.exit_code and "has 5 problem(s)" in output
    for expected in ["1: not JSON", "2: exceeds the limit", "4: sentences"]:
        assert f"a.jsonl:{expected}" in output
