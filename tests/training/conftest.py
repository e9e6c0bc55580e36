import shutil

import pytest

from tests.conftest import build_once, read_jsonl, run_cli_checked, write_jsonl
from tests.training.runs import build_train_command


@pytest.fixture(scope="session")
def finished(shared, labels_data):
    return build_once(
        shared / "finished",
        lambda output_directory: run_cli_checked(
            *build_train_command(labels_data, output_directory)
        ),
    )


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(scope="session")
def few_data(shared, shapes):
    """A dataset of four train images, with the test images as its val split."""

    def prepare_dataset(output_directory):
        records = read_jsonl(shapes)
        val_records = [record | {"split": "val"} for record in records if record["split"] == "test"]
        train_records = [record for record in records if record["split"] == "train"][:4]
        path = write_jsonl(shared / "few.jsonl", train_records + val_records)
        run_cli_checked("prepare", path, "--config", "mlp", "--out", output_directory)

    return build_once(shared / "few", prepare_dataset)
