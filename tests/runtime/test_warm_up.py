"""Warm-up: the server handles queries while its remaining programs compile."""

import threading
from concurrent import futures

import jax
import pytest

from grounding_jax import Grounder, GroundingError
from grounding_jax.data.collation import Batcher
from grounding_jax.features import crops
from grounding_jax.features.encoder_set import EncoderSet
from grounding_jax.server import warm_up
from tests import tiny

TIMEOUT_SECONDS = 100


def test_a_query_does_not_block_on_the_warm_up_and_a_failure_stops_only_the_warm_up(
    dign_run, image_file, monkeypatch, caplog
):
    grounder, may_fail, later_steps = Grounder(dign_run), threading.Event(), []

    def wait_then_fail(*_):
        assert may_fail.wait(TIMEOUT_SECONDS)
        raise GroundingError("no network")

    monkeypatch.setattr(crops, "precompile_encoders", wait_then_fail)
    monkeypatch.setattr(grounder, "find", lambda *_: later_steps.append("find"))
    monkeypatch.setattr(warm_up.log, "handlers", [caplog.handler])
    with warm_up.warm_up_in_background(grounder):
        assert grounder.ground(image_file, "a circle") and "warm-up" not in caplog.text
        may_fail.set()
    assert "the warm-up stopped: no network" in caplog.text and not later_steps


@pytest.mark.parametrize("second_key", ["same", "another"])
def test_get_or_create_blocks_only_on_the_same_key(second_key):
    encoders = EncoderSet(tiny.make_config("dign").features)
    has_started, may_finish = threading.Event(), threading.Event()

    def create_blocking():
        has_started.set()
        return may_finish.wait(TIMEOUT_SECONDS) and "first"

    with futures.ThreadPoolExecutor() as pool:
        first = pool.submit(encoders.get_or_create, "same", create_blocking)
        assert has_started.wait(TIMEOUT_SECONDS)
        second = pool.submit(encoders.get_or_create, second_key, lambda: "second")
        if second_key == "another":
            assert second.result(TIMEOUT_SECONDS) == "second" and not first.done()
        may_finish.set()
    assert (first.result(), second.result()) == (
        "first",
        "first" if second_key == "same" else "second",
    )


def test_the_first_query_is_precompiled_once_with_its_actual_shapes(
    dga_run, image_file, monkeypatch
):
    grounder, is_main_thread, shapes = Grounder(dga_run), [], set()
    collate_rows = Batcher.collate_rows

    def record_collation(*arguments):
        is_main_thread.append(threading.current_thread() is threading.main_thread())
        batch = collate_rows(*arguments)
        shapes.add(repr(jax.tree.map(lambda x: (x.shape, x.dtype), batch)))
        return batch

    monkeypatch.setattr(Batcher, "collate_rows", record_collation)
    first, second = (grounder.ground(image_file, "a red circle") for _ in range(2))
    assert first == second and len(shapes) == 1
    assert not is_main_thread[0] and all(is_main_thread[1:])
