"""Warm-up: precompiles every input shape for texts of up to 64 words, the most common first."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from concurrent import futures

from PIL import Image

from grounding_jax.api.grounder import Grounder
from grounding_jax.errors import GroundingError
from grounding_jax.features import crops
from grounding_jax.features import text as text_features
from grounding_jax.features.encoder_set import DETECTOR

# One length in each word bucket and each phrase bucket, up to 64 words and 32 phrases.
_WORD_COUNTS, _PHRASE_COUNTS = (10, 40), (2, 9)
_FIRST_QUERY = "the red cup next to the plate"  # A typical length, in words and in tokens.

WarmUpStep = Callable[[], object]

log = logging.getLogger(__name__)


def warm_up(grounder: Grounder) -> None:
    """Compiles all shapes, and blocks until that is finished."""
    _schedule_warm_up(grounder, lambda step: step())


@contextlib.contextmanager
def warm_up_in_background(grounder: Grounder) -> Iterator[None]:
    """Blocks until a short expression can be grounded, then compiles the rest in another thread.

    A query whose shape is not yet compiled compiles it on demand.
    """
    failed = False

    def run_unless_failed(step: WarmUpStep) -> None:
        nonlocal failed
        try:
            if not failed:
                step()
        except Exception as error:  # A query that needs this step raises the error again.
            failed, is_bug = True, not isinstance(error, GroundingError)
            log.warning("the warm-up stopped: %s", error, exc_info=is_bug)

    executor = futures.ThreadPoolExecutor(max_workers=1)
    try:
        _schedule_warm_up(grounder, lambda step: executor.submit(run_unless_failed, step))
        yield
    finally:  # Python must not exit while XLA compiles, so this waits for the running step.
        executor.shutdown(cancel_futures=True)


def _schedule_warm_up(grounder: Grounder, schedule_step: Callable[[WarmUpStep], object]) -> None:
    """Runs the steps that any first query needs, and passes all others to `schedule_step`."""
    encoders = grounder._engine.encoders
    text_encoder_names = [
        *[DETECTOR] * encoders.config.detector_queries,
        *encoders.config.get_encoder_configs("words"),
    ]
    encoders.logged_warnings.update(
        text_encoder_names
    )  # The page warns per text, and these texts are synthetic.
    schedule_step(encoders.load_all)
    image = Image.new("RGB", (64, 64))
    get_scene = functools.cache(lambda: grounder.encode(image))
    schedule_step(lambda: crops.precompile_encoders(encoders, get_scene()))
    grounder.ground(image, _FIRST_QUERY)  # With an image, the image and text paths compile at once.
    scene = get_scene()

    schedule_step(functools.partial(grounder.find, scene, _FIRST_QUERY))
    for name in text_encoder_names:
        schedule_step(functools.partial(text_features.precompile_encoder, encoders, name))
    for text, caption in _iter_warm_up_queries():
        schedule_step(functools.partial(grounder.ground, scene, text, caption=caption))
        if not caption:
            schedule_step(functools.partial(grounder.find, scene, text))
    for text, caption in _iter_warm_up_queries():
        schedule_step(functools.partial(grounder.explain, scene, text, caption=caption))


def _iter_warm_up_queries() -> Iterator[tuple[str, bool]]:
    for word_count in _WORD_COUNTS:
        yield "cup " * word_count, False
        yield "a cup and a dog " * (word_count // 5), True  # For the parser.
    for word_count, phrase_count in itertools.product(_WORD_COUNTS, _PHRASE_COUNTS):
        yield "[cup] " * (phrase_count - 1) + f"[{'cup ' * (word_count - phrase_count + 1)}]", True
