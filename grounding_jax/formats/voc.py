"""Pascal VOC XML reader and writer, compatible with VOC, CVAT, Label Studio and Roboflow."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PureWindowsPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from grounding_jax.errors import GroundingError
from grounding_jax.formats import (
    detections,
    image_copies,
    image_directory,
    label_files,
    split_names,
    splits,
    xml_files,
)
from grounding_jax.formats.categories import Category, make_categories
from grounding_jax.formats.image_names import ImageName, normalize_name
from grounding_jax.formats.labelled_dataset import LabelledDataset, LabelledImage, LabelledObject
from grounding_jax.io import files

OWNER = "grounding-jax"  # The <owner><name> of the files that `label` writes.
_ZERO_BASED_OWNERS = (OWNER, "Label Studio")
_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")

MARKER = "Annotations"  # The directory entry that identifies the format.


def load_voc_annotations(
    source: Path, directory: image_directory.ImageDirectory
) -> Iterator[detections.ImageAnnotations]:
    """Loads Pascal VOC XML files, and matches them to the images in `directory`.

    Integer coordinates are 1-based and inclusive, unless <owner><name> is grounding-jax or Label
    Studio. Decimal coordinates are 0-based. A rotated CVAT box gets its axis-aligned enclosing box.
    Splits come from ImageSets/Main/<split>.txt, then from directory names, and default to train.

    Args:
        source: The export root or its Annotations directory. Every .xml file under it is read.
        directory: The directory to search for the images.

    Yields:
        The annotations of each XML file, with 0-based pixel xyxy boxes. Files whose image is
            missing are skipped with a warning. If all images are missing and `directory` is the
            default one, all files are yielded with `match` None.

    Raises:
        GroundingError: `source` has no .xml file, a file is not valid VOC XML, a val or test list
            matches nothing while unlisted images would default to train, an image match is
            ambiguous, or an explicit `directory` contains none of the images.
    """
    export_root, resolved_source = label_files.find_export_root(source), source.resolve()
    paths = list(files.walk_files(export_root))
    annotations, candidate_names = {}, {}
    for path in paths:
        if path.suffix.lower() == ".xml" and path.is_relative_to(resolved_source):
            root = xml_files.read_xml(path)
            candidate_names[path] = _list_candidate_names(
                root, path.relative_to(export_root).with_suffix("")
            )
            annotations[path] = _parse_annotation_element(
                root, path, candidate_names[path][0].raw_path
            )
    if not candidate_names:
        raise GroundingError(f"{source}: has no .xml files")
    primary_names = {path: names[0] for path, names in candidate_names.items()}
    split_by_file = splits.assign_splits(
        primary_names, list(_iter_split_declarations(paths, export_root)), export_root
    ).by_label_file
    matches = label_files.match_images(candidate_names, export_root, directory)
    directory.warn_about_unlabelled(matches.values())
    for path, match in matches.items():
        yield annotations[path]._replace(split=split_by_file[path], match=match)


def read_categories(source: Path) -> list[Category]:
    """Returns the classes of labelmap.txt, if there is one. A line is name:color:parts:actions."""
    if not (path := label_files.find_export_root(source) / "labelmap.txt").is_file():
        return []
    return make_categories(
        detections.validate_class_name(line.rsplit(":", 3)[0], f"{path}:{line_number}")
        for line_number, line in enumerate(files.read_text(path).splitlines(), 1)
        if line.strip() and not line.startswith("# ")
    )


def _iter_split_declarations(
    paths: Iterable[Path], export_root: Path
) -> Iterator[splits.SplitDeclaration]:
    for path in paths:
        is_list = path.as_posix().lower().endswith(f"/imagesets/main/{path.stem.lower()}.txt")
        # A list file such as train_val.txt belongs to the class "train", and declares no split.
        if is_list and (split := split_names.parse_split(path.stem)):
            base = path.parts[len(export_root.parts) : -3]
            yield splits.SplitDeclaration(
                split, str(path), path, base=base, has_extensions=False, lists_backgrounds=False
            )


def _list_candidate_names(root: Element, path: PurePath) -> list[ImageName]:
    """Returns the candidate image names for the XML file at `path`.

    An image and its XML file are often renamed together, so <filename> is used only if it matches
    the XML file's stem.
    """
    file_name = (root.findtext("filename") or "").strip()
    declared_name = ImageName.from_url(file_name)
    if declared_name.extension and declared_name.stem == normalize_name(path.name):
        path = path.with_name(path.name + PureWindowsPath(declared_name.raw_path).suffix)
        names = label_files.list_candidate_names(path, "JPEGImages", has_extension=True)
        return [*names, declared_name] if declared_name.subdirectories else names
    # The XML file name may include the image's extension, as in a.jpg.xml.
    names_with_extension = label_files.list_candidate_names(path, "JPEGImages", has_extension=True)
    if declared_name.extension and declared_name.stem + declared_name.extension == normalize_name(
        path.name
    ):
        return names_with_extension
    return [*label_files.list_candidate_names(path, "JPEGImages"), *names_with_extension]


def _parse_annotation_element(root: Element, path: Path, name: str) -> detections.ImageAnnotations:
    if root.tag != "annotation":
        raise GroundingError(f"{path}: is not Pascal VOC's, whose root is <annotation>")
    has_size = (root.findtext("size/width") or "").strip()
    width, height = (
        xml_files.read_number(root, f"size/{side}", path) if has_size else 0
        for side in ("width", "height")
    )
    is_zero_based = root.findtext("owner/name") in _ZERO_BASED_OWNERS
    objects = [
        _parse_object_element(element, path, is_zero_based) for element in root.findall("object")
    ]
    return detections.ImageAnnotations(name, (width, height), objects, "train", str(path))


def _parse_object_element(
    element: Element, path: Path, is_zero_based: bool
) -> tuple[str, list[float]]:
    name = detections.validate_class_name(
        element.findtext("name") or "", f"{path}: an <object>'s <name>"
    )
    x1, y1, x2, y2 = (xml_files.read_number(element, f"bndbox/{tag}", path) for tag in _BOX_TAGS)
    # VOC's integer coordinates are 1-based and inclusive. CVAT's decimal ones are 0-based.
    has_decimals = any("." in element.findtext(f"bndbox/{tag}", "") for tag in _BOX_TAGS)
    if not (is_zero_based or has_decimals):
        x1, y1 = max(x1 - 1, 0), max(y1 - 1, 0)
    rotation_element = element.find("attributes/attribute[name='rotation']")
    degrees = (
        0 if rotation_element is None else xml_files.read_number(rotation_element, "value", path)
    )
    return name, detections.enclose_rotated_box([x1, y1, x2, y2], degrees)


def save_voc_annotations(dataset: LabelledDataset, output_directory: Path) -> None:
    """Writes `dataset` in Pascal VOC format, with a copy of each image.

    Files written under `output_directory`:
        JPEGImages/: The images, named by `image_copies.assign_flat_names`.
        Annotations/<stem>.xml: The size and objects of each image. Boxes are 0-based integer
            pixels, with sides of at least 1. Scores and masks are not written.
        ImageSets/Main/<split>.txt: The image stems of each split, or of all images in default.txt
            if `dataset.val_fraction` is 0.
        labelmap.txt: One "name:::" line per class.

    Args:
        dataset: The images, objects and categories.
        output_directory: The directory to write to.

    Raises:
        FileExistsError: Annotations/ or ImageSets/Main/ already exists.
    """
    file_names, stems_by_split = (
        image_copies.assign_flat_names(dataset),
        collections.defaultdict(list),
    )
    for subdirectory in ("Annotations", "ImageSets/Main"):
        (output_directory / subdirectory).mkdir(parents=True)

    def write_image(image: LabelledImage, objects: list[LabelledObject]) -> None:
        image_copies.copy_image(
            dataset, image, image_path := output_directory / "JPEGImages" / file_names[image.name]
        )
        root = _build_annotation_element(image, objects, image_path.name, dataset.classes)
        ElementTree.indent(root)
        (output_directory / "Annotations" / f"{image_path.stem}.xml").write_bytes(
            ElementTree.tostring(root, "utf-8")
        )

    dataset.write_images(write_image, dataset.iter_object_lists())
    for image in dataset.images:
        stems_by_split[dataset.get_split(image) if dataset.val_fraction else "default"].append(
            Path(file_names[image.name]).stem
        )
    for split, stems in stems_by_split.items():
        (output_directory / f"ImageSets/Main/{split}.txt").write_text(
            "".join(f"{stem}\n" for stem in stems), "utf-8"
        )
    (output_directory / "labelmap.txt").write_text(
        "".join(f"{name}:::\n" for name in dataset.classes), "utf-8"
    )


def _build_annotation_element(
    image: LabelledImage, objects: list[LabelledObject], name: str, classes: list[str]
) -> ElementTree.Element:
    root, (width, height) = ElementTree.Element("annotation"), image.size
    _append_children(root, folder="JPEGImages", filename=name)
    _append_children(ElementTree.SubElement(root, "owner"), name=OWNER)
    _append_children(ElementTree.SubElement(root, "size"), width=width, height=height, depth=3)
    for labelled_object in objects:
        element = ElementTree.SubElement(root, "object")
        _append_children(element, name=classes[labelled_object.class_id], truncated=0, difficult=0)
        x1, y1, x2, y2 = map(round, labelled_object.box)
        # Written 0-based, because CVAT treats them as 0-based on both import and export.
        xmin, ymin = min(x1, width - 1), min(y1, height - 1)
        box = ElementTree.SubElement(element, "bndbox")
        _append_children(box, xmin=xmin, ymin=ymin, xmax=max(x2, xmin + 1), ymax=max(y2, ymin + 1))
    return root


def _append_children(parent: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        ElementTree.SubElement(parent, tag).text = str(value)
