"""`Explanation`: renders predictions and their traces in a notebook, as HTML, or as a figure."""

import dataclasses
import html
import io
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from grounding_jax.errors import GroundingError
from grounding_jax.features.scene import Scene
from grounding_jax.io import files
from grounding_jax.results import Grounding, Trace
from grounding_jax.text.spans import Span
from grounding_jax.visualization import attention, draw, figure, narrative, pages, ranking
from grounding_jax.visualization.ranking import PhraseRanking

_HTML_SUFFIXES = (".html", ".htm")


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    """The predictions for one text, with the traces of the forward passes that produced them."""

    text: str
    groundings: list[Grounding]
    traces: list[Trace] = dataclasses.field(repr=False)
    scene: Scene
    model: str = ""
    threshold: float | None = None  # `groundings` excludes lower scores.
    # The thresholds of `find`, by phrase span. Without `threshold`, a lower score is a guess.
    default_thresholds: Mapping[Span, float] = dataclasses.field(
        default_factory=dict, repr=False, kw_only=True
    )

    def html(self) -> str:
        """Renders the explanation as an interactive page.

        Returns:
            Self-contained HTML, which loads no other file.
        """
        trace_rankings = self._build_trace_rankings()
        data = {
            "text": self.text,
            "photo": pages.encode_data_url(self.scene.preview),
            "size": self.scene.size,
            "story": list(
                map(
                    dataclasses.asdict,
                    narrative.build_panels(self.text, trace_rankings),
                )
            ),
            "weights": list(
                map(dataclasses.asdict, attention.build_panels(self.text, trace_rankings))
            ),
            "phrases": [
                self._serialise_ranking(phrase_ranking)
                for _, rankings in trace_rankings
                for phrase_ranking in rankings
            ],
        }
        return pages.render_template("explanation.html", data, model=self.model)

    def figure(self, *, with_weights: bool = True) -> Image.Image:
        """Renders the explanation as one static image.

        Args:
            with_weights: Whether to add the attention weights of the steps or motifs, below the
                narrative panels.

        Returns:
            The figure, as a PIL image.
        """
        trace_rankings, image = (
            self._build_trace_rankings(),
            Image.open(io.BytesIO(self.scene.preview)),
        )
        sections = [narrative.build_panels(self.text, trace_rankings)]
        if with_weights:
            sections.append(attention.build_panels(self.text, trace_rankings))
        return figure.render_figure(image, self.scene.size, self.text, sections, self.model)

    def save(self, path: files.PathLike) -> None:
        """Writes the HTML page or the figure, depending on the suffix of `path`.

        Args:
            path: The output file, ending in .html, .htm, .png, .jpg, .jpeg or .webp.

        Raises:
            GroundingError: If `path` has any other suffix.
        """
        if is_html_path(path := Path(path)):
            files.write_bytes(path, self.html().encode())
        else:
            draw.save_image(self.figure(), path)

    def _build_trace_rankings(self) -> list[tuple[Trace, list[PhraseRanking]]]:
        phrase_counter = itertools.count()
        return [
            (
                trace,
                [
                    ranking.build_phrase_ranking(
                        trace,
                        phrase_index,
                        next(phrase_counter),
                        *self._split_predictions_and_alternatives(trace, phrase_index),
                        self._get_threshold(trace.phrases[phrase_index]),
                    )
                    for phrase_index in range(len(trace.phrases))
                ],
            )
            for trace in self.traces
        ]

    def _split_predictions_and_alternatives(
        self, trace: Trace, phrase_index: int
    ) -> tuple[list[Grounding], list[Grounding]]:
        """Returns a phrase's predictions, and its next-best alternatives."""
        predictions = [
            grounding
            for grounding in self.groundings
            if grounding.span == trace.phrases[phrase_index]
        ]
        ranked = ranking.extend_with_alternatives(
            trace, phrase_index, predictions, detected=self.scene.is_detected
        )
        threshold = self._get_threshold(trace.phrases[phrase_index])
        found_count = sum(grounding.score >= threshold for grounding in predictions[:1])
        return ranked[:found_count], ranked[found_count:]

    def _get_threshold(self, span: Span) -> float:
        return self.default_thresholds.get(span, 0) if self.threshold is None else self.threshold

    def _serialise_ranking(self, phrase_ranking: PhraseRanking) -> dict[str, Any]:
        predictions, alternatives = (
            [candidate._asdict() for candidate in candidates]
            for candidates in (phrase_ranking.predictions, phrase_ranking.alternatives)
        )
        label = self.text[slice(*phrase_ranking.span)]
        return {
            "span": phrase_ranking.span,
            "label": label,
            "found": predictions,
            "others": alternatives,
        }

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox="allow-scripts" title="Explanation" width="100%" height="720" '
            f'style="border: 0" srcdoc="{html.escape(self.html())}"></iframe>'
        )


@dataclasses.dataclass(frozen=True, eq=False)
class SetExplanation(Explanation):
    """An explanation of `find`: all `groundings` are predictions, and `alternatives` rank next."""

    alternatives: list[Grounding] = dataclasses.field(default_factory=list)

    def _split_predictions_and_alternatives(
        self, trace: Trace, phrase_index: int
    ) -> tuple[list[Grounding], list[Grounding]]:
        predictions, alternatives = (
            [grounding for grounding in groundings if grounding.span == trace.phrases[phrase_index]]
            for groundings in (self.groundings, self.alternatives)
        )
        return predictions, alternatives


def is_html_path(path: Path) -> bool:
    """Returns True for an HTML suffix and False for an image suffix, and raises for any other."""
    if path.suffix.lower() not in (*_HTML_SUFFIXES, *draw.IMAGE_FORMATS):
        suffixes = ", ".join([*_HTML_SUFFIXES, *draw.IMAGE_FORMATS])
        raise GroundingError(f"{path}: an explanation's name must end in {suffixes}")
    return path.suffix.lower() in _HTML_SUFFIXES
