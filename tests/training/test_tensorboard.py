"""The TensorBoard event writer."""

import threading

import pytest
from etils import epath
from tensorboardX.record_writer import RecordWriter

from grounding_jax import GroundingError
from grounding_jax.training.logs.tensorboard import TensorBoardWriter


def test_scalars_are_flushed_in_batches_without_blocking_steps(tmp_path, monkeypatch):
    """In a bucket, each flush uploads the whole file."""
    writer, flush_threads, steps_finished = (
        TensorBoardWriter(epath.Path(tmp_path), 1),
        [],
        threading.Event(),
    )

    def flush_blocking(_):
        flush_threads.append(threading.current_thread())
        assert threading.current_thread() is not threading.main_thread()
        steps_finished.wait()

    monkeypatch.setattr(RecordWriter, "flush", flush_blocking)
    for step in range(50):
        writer.write_scalars(step, {"train/loss": 1.0, "train/speed": 2.0})
        writer.flush()
    steps_finished.set()
    writer.close()
    [event_file] = tmp_path.iterdir()
    assert len(flush_threads) <= 3 and event_file.read_bytes().count(b"train/loss") == 50


def test_a_failed_write_is_reported(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    writer = TensorBoardWriter(epath.Path(tmp_path), 1)
    monkeypatch.setattr(RecordWriter, "flush", raise_disk_full)
    with pytest.raises(GroundingError, match=r"cannot be written \(No space"):
        writer.close()
