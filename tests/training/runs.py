"""A small training config and run helpers. Most training tests share its compiled programs."""

from tests.conftest import read_jsonl, to_config_flags

SMALL_RUN_OVERRIDES = {
    "model.width": 32,
    "optimizer.schedule": "constant",
    "train.buckets": 1,
    "train.steps": 6,
    "train.checkpoint_every": 2,
    "train.log_every": 1,
}


def build_train_command(data, workdir, **overrides):
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    return (
        "train",
        "--config",
        "mlp",
        "--data",
        data,
        "--workdir",
        workdir,
        *to_config_flags(SMALL_RUN_OVERRIDES | overrides),
    )


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_metric_values(workdir, name):
    return [line[name] for line in read_jsonl(workdir / "metrics.jsonl") if name in line]


def read_losses(workdir):
    return read_metric_values(workdir, "train/loss"), read_metric_values(workdir, "val/loss")
