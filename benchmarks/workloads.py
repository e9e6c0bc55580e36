"""The inputs of the batch benchmarks, and the `predict` and `label` jobs that run on them."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grounding_jax.inference import predict
from grounding_jax.inference.engine import Engine
from grounding_jax.inference.labelling import candidates, job
from grounding_jax.inference.labelling.labeller import LabellingOptions
from grounding_jax.io.images import load_image
from grounding_jax.text.nouns import NOUNS

_COCO_SIZE = 640, 480
COCO_NAMES = NOUNS[:80]
_EXAMPLE_IMAGES = sorted(Path(__file__).parents[1].glob("examples/*.jpg"))
_MAX_DISTINCT_IMAGES = 256  # Later files are copies.
_WORD_CHOICES = (
    ["red", "blue", "white", "black", "small", "large", "dark", "round", "old", "striped"],
    [*["cup", "person"] * 20, *COCO_NAMES],
    ["on the left", "on the right", "in front", *(f"next to the {x}" for x in COCO_NAMES[:3])],
)

WORDS = {"the", *" ".join(itertools.chain(*_WORD_CHOICES)).split()}


class Workload(NamedTuple):
    """JPEG files in `directory`/images, each with a referring expression."""

    directory: Path
    queries: list[tuple[Path, str]]

    @classmethod
    def create(cls, directory: Path, count: int, source_directory: Path | None) -> "Workload":
        """Writes `count` images, and an annotation file.

        The images are copies of the JPEG files in `source_directory`, or if that is None, crops of
        the example images at COCO's usual size.
        """
        rng = np.random.default_rng(0)
        (directory / "images").mkdir(parents=True)
        paths = [directory / f"images/{index:06d}.jpg" for index in range(count)]
        if source_directory is None:
            _write_crops(source_paths := paths[:_MAX_DISTINCT_IMAGES], rng)
        elif not (source_paths := sorted(source_directory.glob("*.jpg"))):
            raise SystemExit(f"{source_directory}: has no .jpg files")
        for path, source_path in zip(paths, itertools.cycle(source_paths)):
            if path != source_path:
                shutil.copyfile(source_path, path)
        queries = [(path, " ".join(["the", *map(rng.choice, _WORD_CHOICES)])) for path in paths]
        records = (
            {"image": f"images/{path.name}", "sentences": [{"text": text}]}
            for path, text in queries
        )
        (directory / "queries.jsonl").write_text("\n".join(map(json.dumps, records)))
        return cls(directory, queries)

    def run_predict(self, engine: Engine) -> None:
        """Runs `predict`, from the annotation file to the output file."""
        engine.encoders.text_cache.clear()  # Otherwise each run reuses the previous embeddings.
        predict.predict_annotations(
            self.directory / "queries.jsonl",
            self._create_output_path(),
            lambda: engine,
            caption=False,
            top_k=1,
        )

    def run_label(self, engine: Engine) -> None:
        """Runs `label` with COCO's 80 names, from the image files to a COCO dataset."""
        classes = [(name, None) for name in COCO_NAMES]
        options = LabellingOptions(classes, "coco", None, None, tile=False, masks=False, most=None)
        job.label_directory(
            self.directory / "images", self._create_output_path(), options, lambda: engine
        )

    def count_candidates(self) -> int:
        """Returns the number of boxes before NMS in one run of `label`."""
        path = next(self.directory.glob(f"output-*/output/{candidates.FILE_NAME}"))
        results = candidates.read_results(path.parent, len(COCO_NAMES))
        return sum(len(result["candidates"]) for result in results)

    def remove_outputs(self) -> None:
        for path in self.directory.glob("output-*"):
            shutil.rmtree(path)

    def _create_output_path(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="output-", dir=self.directory), "output")


def _write_crops(paths: Sequence[Path], rng: np.random.Generator) -> None:
    for path, image in zip(paths, itertools.cycle(map(load_image, _EXAMPLE_IMAGES))):
        left, top = rng.uniform(0, 0.2, 2) * image.size
        image.resize(_COCO_SIZE, box=(left, top, *image.size)).save(path, quality=90)
