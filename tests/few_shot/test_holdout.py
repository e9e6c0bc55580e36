"""`teach` trains on no copy of a held-out image."""

import pytest
from PIL import Image

from grounding_jax import GroundingError
from grounding_jax.few_shot import labelled_images
from tests.conftest import write_jsonl


def select_training_lines(directory, images):
    """Takes (file name, colour, split) for each image, and returns the selected line numbers."""
    records = []
    for name, colour, split in images:
        Image.new("RGB", (32, 32), colour).save(directory / name)
        regions = [{"box": [1, 1, 9, 9], "label": "cup"}]
        records.append({"image": name, "split": split, "sentences": [], "regions": regions})
    loaded = labelled_images.load_ground_truth(write_jsonl(directory / "a.jsonl", records), None)
    selected = labelled_images.select_training_images(loaded)
    return [int(x.location.rpartition(":")[2]) for x in selected]


def test_an_augmented_copy_of_a_val_image_is_held_out(tmp_path):
    images = [
        (f"a_jpg.rf.{'1' * 32}.jpg", "red", "val"),
        (f"a_jpg.rf.{'2' * 32}.jpg", "green", "train"),
        (f"b_jpg.rf.{'3' * 32}.jpg", "blue", "train"),
    ]
    assert select_training_lines(tmp_path, images) == [3]


def test_a_train_split_of_only_copies_is_refused(tmp_path):
    with pytest.raises(GroundingError, match=r"a\.jsonl:2: .* copy of a held-out image"):
        select_training_lines(tmp_path, [("a.png", "red", "val"), ("b.png", "red", "train")])
