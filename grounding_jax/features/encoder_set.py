"""Lazy loading and compilation of the frozen encoders, and their batch size."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import cachetools
import jax
from flax import nnx

from grounding_jax.config.registry import is_built_in
from grounding_jax.config.schema import FeatureConfig
from grounding_jax.encoders import loading, registry
from grounding_jax.encoders.base import Detector, ImageEncoder, TextEncoder
from grounding_jax.runtime.compilation import jit_frozen

DETECTOR = "detector"  # The detector's name among the encoders, and that of its feature sets.

_MAX_BATCH_SIZE = 64  # Per device. At 576 pixels, each matrix product then has 20,000 rows.
# An upper bound on the memory per image in a ViT with 16-pixel patches: activations and attention.
_BYTES_PER_PIXEL, _BYTES_PER_PATCH_PAIR, _PATCH_SIZE = 200, 100, 16
_BATCHES_IN_FLIGHT = 2  # One runs while the next is transferred to the device.
_MEMORY_FRACTION = 0.6  # The rest is for the weights and for the models' batches.
_TEXT_CACHE_SIZE = 100_000  # About 100 MB.


def estimate_batch_size(image_size: int, memory_bytes: int | None) -> int:
    """Returns a per-device batch size. A CPU reports no memory, and is fastest with 1."""
    bytes_per_image = (
        _BYTES_PER_PIXEL * image_size**2 + _BYTES_PER_PATCH_PAIR * (image_size // _PATCH_SIZE) ** 4
    )
    image_capacity = int(
        _MEMORY_FRACTION * (memory_bytes or 0) / (_BATCHES_IN_FLIGHT * bytes_per_image)
    )
    return min(2 ** (max(image_capacity, 1).bit_length() - 1), _MAX_BATCH_SIZE)


class EncoderSet:
    """The frozen encoders of a config, keyed by feature set name. Thread-safe.

    Args:
        config: The encoders and their settings.
        cached: Whether image features are cached on disk.
        batch_size: Images per encoder call. None estimates it from the device memory.
    """

    def __init__(
        self, config: FeatureConfig, *, cached: bool = False, batch_size: int | None = None
    ) -> None:
        self.config, self._use_disk_cache, self._batch_size = config, cached, batch_size
        self.in_flight_semaphore = threading.BoundedSemaphore(_BATCHES_IN_FLIGHT)
        self.text_cache = cachetools.LRUCache[tuple[str, str], Any](_TEXT_CACHE_SIZE)
        self.text_cache_lock = threading.Lock()
        self.logged_warnings: set[str] = set()  # The keys of the warnings already logged.
        self.truncated_count = 0  # The number of phrases truncated so far.
        self._settings = {DETECTOR: config.detector_settings}
        self._settings |= (
            config.get_encoder_configs("photo")
            | config.get_encoder_configs("words")
            | config.encoders
        )
        self._instances: dict[object, Any] = {}
        self._creation_locks: dict[object, threading.Lock] = {}
        self._load_lock = threading.Lock()  # transformers' lazy imports are not thread-safe.

    @functools.cached_property
    def batch_size(self) -> int:
        """The number of images per image encoder call, across all of this host's devices."""
        memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        per_device_size = estimate_batch_size(self.config.max_image_size, memory_bytes)
        return self._batch_size or per_device_size * jax.local_device_count()

    @property
    def device_batch_size(self) -> int:
        """The number of images per device in a batch. By default it is 1 only on a CPU."""
        return -(-self.batch_size // jax.local_device_count())

    @property
    def detector(self) -> Detector:
        return self._load_encoder(DETECTOR)

    def get_image_encoder(self, name: str) -> ImageEncoder:
        return self.detector.image if name == DETECTOR else self._load_encoder(name)

    def get_text_encoder(self, name: str) -> TextEncoder:
        return self.detector.text if name == DETECTOR else self._load_encoder(name)

    def load_all(self) -> None:
        for name in self._settings:
            self._load_encoder(name)

    def get_or_create(self, key: object, factory: Callable[[], Any]) -> Any:
        """Returns the memoised `factory()` for `key`. Threads block each other only on one key."""
        if key not in self._instances:
            with self._creation_locks.setdefault(key, threading.Lock()):
                if key not in self._instances:
                    self._instances[key] = factory()
        return self._instances[key]

    def compile_function(
        self,
        function: Callable[..., Any],
        name: str | None,
        module: nnx.Module,
        *,
        shard_inputs: bool = True,
    ) -> Callable[..., Any]:
        """Compiles `function(module, inputs)`, where `module` belongs to the encoder `name`."""

        def jit_function() -> Callable[..., Any]:
            signature = name and self.get_file_signature(name)
            return jit_frozen(
                module,
                function,
                shard_inputs=shard_inputs,
                to_host=False,
                name=signature and (signature, self.config),
            )

        return self.get_or_create((function, name), jit_function)

    def get_file_signature(self, name: str) -> object:
        """Returns a value that changes with the encoder's files, or None for a custom class."""
        settings = self._settings[name]
        if not is_built_in(type(self._load_encoder(name))):
            return None
        return loading.stat_files(settings.name), settings.image_size, self.config.bfloat16

    def get_cache_key(self, name: str) -> Any:
        """Returns the encoder's machine-independent cache key, or None if it is not cached."""
        settings = self._settings[name]

        def compute_key() -> object:
            if not (self._use_disk_cache and self.get_file_signature(name)):
                return None
            return (
                loading.compute_weights_digest(settings.name),
                settings.image_size,
                self.config.bfloat16,
            )

        return self.get_or_create(("cache key", name), compute_key)

    def _load_encoder(self, name: str) -> Any:
        def create_encoder() -> Any:
            settings = self._settings[name]
            base_class: Any = ImageEncoder if settings.reads in ("photo", "crops") else TextEncoder
            base_class = Detector if name == DETECTOR else base_class
            load_weights = functools.partial(
                registry.resolve_encoder_class(settings.name, base_class).load, settings
            )
            with self._load_lock:
                return (
                    loading.load_in_bfloat16(load_weights)
                    if self.config.bfloat16
                    else load_weights()
                )

        return self.get_or_create(name, create_encoder)
