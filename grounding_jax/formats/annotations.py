"""The native annotation format: JSON Lines with one record per image, and its validation.

docs/reference/formats.md describes the schema.
"""

import dataclasses
import difflib
import json
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from grounding_jax.errors import GroundingError
from grounding_jax.io import files, images, validation
from grounding_jax.text import spans

_MAX_LINE_CHARACTERS = 32_000_000
MAX_REGIONS = 1_024
_MAX_NORMALISED_COORDINATE = 1.5  # Normalised coordinates may slightly exceed [0, 1].
_MAX_AMBIGUOUS_FRAME_SIDE = 8  # Up to this frame side, such values may be pixels.

IndexPair = tuple[NonNegativeInt, NonNegativeInt]


def _check_corners(box: tuple[float, ...]) -> tuple[float, ...]:
    if box[2] <= box[0] or box[3] <= box[1]:
        raise ValueError(
            f"{format_box(box)} has no area as x1, y1, x2, y2. "
            f"If it is xywh, write [x, y, x + w, y + h]"
        )
    return box


def _normalize_split_name(name: str) -> str:
    name = name.strip()
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name == "all":  # TFDS's naming rules.
        raise ValueError(f"{name!r} must be letters, digits and _, and not 'all'")
    return name.lower() if name.lower() in ("train", "val", "test") else name


def _check_relation_indices(pairs: list[IndexPair] | None, count: int, item_name: str) -> None:
    for pair in pairs or ():
        if max(pair) >= count:
            raise ValueError(f"relations: {list(pair)} is out of range for {count} {item_name}")


def format_box(box: Iterable[float]) -> str:
    return f"[{', '.join(f'{value:g}' for value in box)}]"


Box = Annotated[tuple[float, float, float, float], AfterValidator(_check_corners)]


_BOX_KEYS = {"box", "boxes", "bbox", "bboxes"}


class _AnnotationModel(pydantic.BaseModel):
    """Base model: keys are case-insensitive, null means absent, and extra keys are ignored."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {key.strip().lower(): value for key, value in fields.items() if value is not None}
        field_names = cls.model_fields.keys()
        for key in sorted(fields.keys() - field_names):
            if (
                key in _BOX_KEYS
                and cls is not Record
                and not fields.keys() & field_names & _BOX_KEYS
            ):
                raise ValueError(
                    f"unknown key {key!r}; a target is in a phrase's 'boxes', which is a list of "
                    f"boxes, and a candidate in a region's 'box'"
                )
            if suggestions := difflib.get_close_matches(
                key, field_names - fields.keys(), n=1, cutoff=0.8
            ):
                raise ValueError(f"unknown key {key!r}; did you mean {suggestions[0]!r}?")
        return fields


class AnnotatedMention(_AnnotationModel):
    """One object that a referring expression mentions."""

    span: IndexPair  # The character span of the object's name.
    box: Box
    # The boxes of all objects that match the words in `span`.
    peers: Annotated[list[Box], Field(max_length=MAX_REGIONS)] = []


class AnnotatedPhrase(_AnnotationModel):
    span: IndexPair
    boxes: list[Box] = []
    types: list[Annotated[str, AfterValidator(spans.normalize_text)]] = []
    region: NonNegativeInt | None = None
    # The mentioned objects in dependency order, so the target is last.
    mentions: Annotated[list[AnnotatedMention], Field(min_length=1)] | None = Field(
        default=None, exclude_if=operator.not_
    )
    # True if no object in the image matches the phrase.
    absent: bool = Field(default=False, exclude_if=operator.not_)
    # True if the phrase gives only a category and a location, and no visual attribute.
    plain: bool = Field(default=False, exclude_if=operator.not_)
    # The category name, if the phrase has no other content: "cup" for "find all the cups".
    bare_name: str = Field(default="", exclude_if=operator.not_)

    @pydantic.model_validator(mode="after")
    def _check_absent_has_no_target(self) -> Self:
        if self.absent and (self.boxes or self.mentions or self.region is not None):
            raise ValueError("an absent phrase can have no boxes, region or mentions")
        return self

    @pydantic.field_validator("boxes", "region", "mentions", mode="wrap")
    @classmethod
    def _validate_target_field(cls, value: Any, handler: Any, info: pydantic.ValidationInfo) -> Any:
        if (info.context or {}).get("targets", True):
            return handler(value)
        return [] if info.field_name == "boxes" else None


class AnnotatedSentence(_AnnotationModel):
    text: Annotated[str, AfterValidator(spans.validate_text)]
    phrases: Annotated[list[AnnotatedPhrase], Field(max_length=spans.MAX_PHRASES)] | None = None
    relations: list[IndexPair] | None = None

    @pydantic.model_validator(mode="after")
    def _check_indexes(self) -> Self:
        for index, phrase in enumerate(self.phrases or ()):
            start, end = phrase.span
            if end > len(self.text) or not self.text[start:end].strip():
                raise ValueError(
                    f"phrases[{index}].span {list(phrase.span)} covers no words in the "
                    f"{len(self.text)} characters of {self.text!r:.60}"
                )
            for mention in phrase.mentions or ():
                if not start <= mention.span[0] < mention.span[1] <= end:
                    raise ValueError(
                        f"phrases[{index}].mentions: the span {list(mention.span)} must lie in "
                        f"its phrase's, {list(phrase.span)}"
                    )
        phrase_count = 1 if self.phrases is None else len(self.phrases)
        _check_relation_indices(self.relations, phrase_count, "phrases")
        return self

    @property
    def effective_phrases(self) -> list[AnnotatedPhrase]:
        """Returns `phrases`, or one phrase that spans `text` if `phrases` is None."""
        if self.phrases is None:
            return [AnnotatedPhrase(span=spans.trim_span(self.text, (0, len(self.text))))]
        return self.phrases


class AnnotatedRegion(_AnnotationModel):
    box: Box
    label: str = ""
    # True if the box encloses many objects with this label, as COCO's `iscrowd` does.
    crowd: bool = Field(default=False, exclude_if=operator.not_)


def _check_id(value: Any) -> Any:
    if not isinstance(value, str | int):
        raise ValueError("must be a string or an integer")
    return value


class Record(_AnnotationModel):
    """The annotations of one image: its sentences and, optionally, its candidate regions."""

    id: Annotated[str | int, BeforeValidator(_check_id)] | None = None
    image: str | None = None
    split: Annotated[str, AfterValidator(_normalize_split_name)] = "train"
    width: pydantic.PositiveInt | None = None
    height: pydantic.PositiveInt | None = None
    sentences: list[AnnotatedSentence]
    regions: Annotated[list[AnnotatedRegion], Field(max_length=MAX_REGIONS)] | None = None
    relations: list[IndexPair] | None = None
    features: str | None = None  # A .npy file with a row for each region.

    @pydantic.model_validator(mode="after")
    def _check_indexes(self) -> Self:
        if (self.width is None) != (self.height is None):
            raise ValueError("give both width and height, or neither")
        count = len(self.regions or ())
        _check_relation_indices(self.relations, count, "regions")
        for index, sentence in enumerate(self.sentences):
            for phrase in sentence.phrases or ():
                if phrase.region is not None and phrase.region >= count:
                    raise ValueError(
                        f"sentences[{index}]: region {phrase.region} is out of range for "
                        f"{count} regions"
                    )
        return self

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None

    @property
    def boxes(self) -> list[Box]:
        """Returns the distinct boxes of the phrases, their mentions and the regions."""
        phrases = [phrase for sentence in self.sentences for phrase in sentence.phrases or ()]
        boxes = [box for phrase in phrases for box in phrase.boxes]
        for mention in (mention for phrase in phrases for mention in phrase.mentions or ()):
            boxes += [mention.box, *mention.peers]
        return list(dict.fromkeys(boxes + [region.box for region in self.regions or ()]))

    def drop_regions(self) -> None:
        """Removes the candidate regions, and the relations, features and indices that use them."""
        self.regions = self.relations = self.features = None
        for sentence in self.sentences:
            for phrase in sentence.phrases or ():
                phrase.region = None

    def clip_to_frame(self, size: tuple[int, int]) -> int:
        """Sets the frame to `size`, clips the boxes, and returns the number of clipped boxes."""
        self.width, self.height = size
        clipped = {box: clip_box(box, size) for box in self.boxes}
        for phrase in (phrase for sentence in self.sentences for phrase in sentence.phrases or ()):
            phrase.boxes = [clipped[box] for box in phrase.boxes]
            for mention in phrase.mentions or ():
                mention.box = clipped[mention.box]
                mention.peers = [clipped[box] for box in mention.peers]
        for region in self.regions or ():
            region.box = clipped[region.box]
        return sum(box != clipped_box for box, clipped_box in clipped.items())


def clip_box(box: Box, size: tuple[int, int]) -> Box:
    """Clips a pixel xyxy `box` to a frame of `size` (width, height).

    Raises:
        GroundingError: `box` appears to be normalised, or lies entirely outside the frame.
    """
    width, height = size
    looks_normalised = (
        min(box) > -_MAX_NORMALISED_COORDINATE and 0 < max(box) < _MAX_NORMALISED_COORDINATE
    )
    if looks_normalised and min(size) > _MAX_AMBIGUOUS_FRAME_SIDE:
        raise GroundingError(
            f"the box {format_box(box)} looks like normalised coordinates; "
            f"boxes are in pixels of the {width} x {height} frame"
        )
    x1, y1, x2, y2 = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    if x2 <= x1 or y2 <= y1:
        raise GroundingError(f"the box {format_box(box)} lies outside the {width} x {height} frame")
    return x1, y1, x2, y2


@dataclasses.dataclass(frozen=True)
class AnnotationLine:
    """One unparsed line of an annotation file, so that a batch job can skip an invalid line."""

    path: Path
    number: int
    content: str  # Truncated to _MAX_LINE_CHARACTERS + 1 characters.

    @property
    def location(self) -> str:
        return f"{self.path}:{self.number}"

    def parse_json(self) -> Any:
        if len(self.content) > _MAX_LINE_CHARACTERS:
            raise GroundingError(
                f"{self.location}: exceeds the limit of {_MAX_LINE_CHARACTERS:,} characters a line"
            )
        if re.search("[\udc80-\udcff]", self.content):
            raise GroundingError(f"{self.location}: not UTF-8 text; save the file as UTF-8")
        try:
            return json.loads(self.content.lstrip("\ufeff"))  # Concatenated files contain BOMs.
        except json.JSONDecodeError as error:
            raise GroundingError(
                f"{self.location}: not JSON at column {error.pos + 1} ({error.msg}); "
                f"each line must hold one whole record"
            ) from None
        except (RecursionError, ValueError):
            raise GroundingError(f"{self.location}: nested too deeply, or a huge number") from None

    def parse_record(self, *, targets: bool = True) -> Record:
        """Parses the line. If `targets` is False, ignores phrase boxes, regions and mentions."""
        return validation.parse_value(
            Record, self.parse_json(), self.location, context={"targets": targets}
        )

    def get_image_path(self, record: Record) -> Path | None:
        return self.resolve_path(record.image)

    def read_frame_size(self, record: Record) -> tuple[int, int]:
        """Returns the frame size of `record`'s boxes, validated against its image if it exists."""
        path = self.get_image_path(record)
        if path and (not record.size or path.exists()):
            return images.resolve_frame_size(path, record.size)
        if not record.size:
            raise GroundingError("a record with no image needs width and height")
        return record.size

    def resolve_path(self, name: str | None) -> Path | None:
        return self.path.parent / name.replace("\\", "/") if name else None


def iter_lines(path: Path) -> Iterator[AnnotationLine]:
    """Yields the non-blank lines of the file at `path`."""
    with (
        files.wrap_read_errors(path),
        path.open(encoding="utf-8-sig", errors="surrogateescape") as file,
    ):
        contents = iter(lambda: file.readline(_MAX_LINE_CHARACTERS + 1), "")
        for line_number, content in enumerate(contents, start=1):
            if len(content) > _MAX_LINE_CHARACTERS:
                yield AnnotationLine(path, line_number, content)
                while content and not content.endswith("\n"):  # Discards the rest of the line.
                    content = file.readline(_MAX_LINE_CHARACTERS)
            elif content.strip():
                yield AnnotationLine(path, line_number, content.rstrip())


def write_records(path: Path, records: Iterable[Record]) -> None:
    with (
        files.write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        for record in records:
            file.write(record.model_dump_json(exclude_unset=True, exclude_none=True) + "\n")
