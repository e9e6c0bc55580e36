"""Image feature extraction: `encode_image`, and the host-side batching and caching around it."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8
from PIL import Image

from grounding_jax.config.schema import FeatureConfig
from grounding_jax.encoders.base import ImageEncoder
from grounding_jax.features import regions as region_ops
from grounding_jax.features import resizing, text
from grounding_jax.features.encoder_set import DETECTOR, EncoderSet
from grounding_jax.features.regions import FeatureMap, RegionProposer
from grounding_jax.features.scene import Scene
from grounding_jax.features.sources import SceneSource, needs_detection
from grounding_jax.io import images
from grounding_jax.models.batch import DETECTOR_KEYS, Patches, Regions
from grounding_jax.runtime import cache, prefetch
from grounding_jax.runtime.compilation import round_up_to_bucket
from grounding_jax.runtime.devices import transfer_batch
from grounding_jax.text.nouns import NOUNS
from grounding_jax.text.spans import normalize_text

_MIN_PADDED_REGIONS = 32  # Most images have fewer labelled objects, so share one compilation.
_MIN_TILES_PER_IMAGE = 6  # For an aspect ratio of 4:3, so that the tiles still fill a batch.
_FULL_RESOLUTION_THREADS = 2  # One decodes while the other waits for the device.


class Pixels(NamedTuple):
    """Images preprocessed to an image encoder's square input."""

    values: UInt8[np.ndarray | Array, "images size size 3"]
    extent: Float[
        np.ndarray, "images 2"
    ]  # The fraction of the width and height that an image fills.

    @classmethod
    def from_images(cls, pil_images: Sequence[Image.Image], encoder: ImageEncoder) -> "Pixels":
        values = np.stack([encoder.preprocess(image) for image in pil_images])
        return cls(values, np.stack([encoder.compute_extent(image) for image in pil_images]))


class ImageInputs(NamedTuple):
    """The batched inputs of `encode_image`."""

    # Keyed by encoder name. An encoder whose feature map is given is not run again.
    encoder_inputs: dict[str, Pixels | FeatureMap]
    given_regions: Regions | None = None  # User-supplied boxes.
    # The embeddings of the regions' labels, which replace pixels under `from_labels`.
    label_queries: Float[np.ndarray, "images regions query_dim"] | None = None


class ImageFeatures(NamedTuple):
    """The batched outputs of `encode_image`."""

    regions: Regions  # `labels` are indices into `NOUNS`.
    patches: Patches | None


class ImageModules(nnx.Module):
    """The weights that `encode_image` needs: the encoders in `names`, and the detection head."""

    def __init__(self, encoders: EncoderSet, names: Iterable[str], *, with_proposer: bool) -> None:
        self.config = encoders.config
        self.towers = nnx.Dict({name: encoders.get_image_encoder(name) for name in names})
        self.proposer = _build_proposer(encoders) if with_proposer else None


def encode_image(modules: ImageModules, inputs: ImageInputs) -> ImageFeatures:
    """Returns each image's regions with their feature sets, and any patches."""
    config = modules.config
    feature_maps = {
        name: encoder_input
        if isinstance(encoder_input, FeatureMap)
        else compute_feature_map(modules.towers[name], encoder_input)
        for name, encoder_input in inputs.encoder_inputs.items()
    }

    def extract_regions(
        feature_maps: dict[str, FeatureMap], regions: Any, label_queries: Any
    ) -> Regions:
        sets: dict[str, Array] = {}
        if modules.proposer is not None:
            proposals, noun_indices = modules.proposer(
                feature_maps.get(DETECTOR), regions, label_queries
            )
            regions = Regions(
                proposals.mask,
                proposals.boxes,
                labels=noun_indices,
                objectness=proposals.objectness,
            )
            sets |= {DETECTOR: proposals.features} if config.visual == DETECTOR else {}
            sets |= {DETECTOR_KEYS: proposals.keys} if config.detector_queries else {}
        sets |= {
            name: region_ops.pool_features(feature_maps[name], regions.boxes)
            for name in config.pooled_set_names
        }
        return regions.replace(
            sets={name: features.astype(jnp.float16) for name, features in sets.items()}
        )

    return ImageFeatures(
        jax.vmap(extract_regions)(feature_maps, inputs.given_regions, inputs.label_queries),
        jax.vmap(region_ops.build_patches)(feature_maps[config.patches])
        if config.patches
        else None,
    )


def compute_feature_map(encoder: ImageEncoder, pixels: Pixels | resizing.Canvases) -> FeatureMap:
    """Returns the encoder's feature map, rounded to float16 so that caching changes no result."""
    if isinstance(pixels, resizing.Canvases):
        resized = resizing.resize_canvases(pixels, encoder.size, encoder.resampling)
        pixels = Pixels(resized, pixels.target_sizes / encoder.size)
    values = encoder(jnp.asarray(pixels.values))
    return FeatureMap(values.astype(jnp.float16), jnp.asarray(pixels.extent))


@dataclasses.dataclass(frozen=True, eq=False)
class SceneBatch:
    """Encoded images whose arrays stay on the devices. The arrays may have padding images."""

    config: FeatureConfig
    sources: Sequence[SceneSource]
    features: ImageFeatures
    feature_maps: FeatureMap | None  # The detector's.
    canvases: resizing.Canvases | None  # None if the host resized the images.

    @functools.cached_property
    def scenes(self) -> list[Scene]:
        """The scene of each of `sources`, copied to the host on first use."""
        keeps_maps = any(source.keeps_intermediates for source in self.sources)
        features, feature_maps = jax.device_get(
            (self.features, self.feature_maps if keeps_maps else None)
        )
        return [
            self._build_scene(index, features, feature_maps) for index in range(len(self.sources))
        ]

    def _build_scene(self, index: int, features: Any, feature_maps: Any) -> Scene:
        source, has_crops = self.sources[index], self.config.get_encoder_configs("crops")
        regions = features.regions.take((index, slice(features.regions.mask[index].sum())))
        nouns = [] if regions.labels is None else [NOUNS[noun] for noun in regions.labels.tolist()]
        pairs = itertools.zip_longest(map(normalize_text, source.labels), nouns, fillvalue="")
        sets = regions.sets | ({} if source.features is None else {"file": source.features})
        image = source.image if source.keeps_intermediates or has_crops else None
        return Scene(
            size=source.size,
            feature_config=self.config,
            regions=regions.replace(labels=None, sets=sets),
            is_detected=source.boxes is None,
            labels=[label or noun for label, noun in pairs],
            relations=source.relations,
            patches=features.patches and features.patches.take(index),
            preview=images.encode_preview_jpeg(image) if image else b"",
            pixels=resizing.fit_to_min_canvas(image) if image and has_crops else None,
            image=source.image if source.keeps_image else None,
            feature_map=feature_maps and FeatureMap(*(x[index].copy() for x in feature_maps)),
        )


def encode_scenes(encoders: EncoderSet, sources: Sequence[SceneSource]) -> list[Scene]:
    """Returns one scene for each of `sources`, in order."""
    scenes: dict[int, Scene] = {}
    for indices, batch in iter_scene_batches(encoders, sources):
        scenes.update(zip(indices, batch.scenes, strict=True))
    return [scenes[index] for index in range(len(sources))]


def iter_scene_batches(
    encoders: EncoderSet, sources: Sequence[SceneSource]
) -> Iterator[tuple[list[int], SceneBatch]]:
    """Encodes `sources`, and yields each batch with the indices of its sources.

    A source with user-supplied regions is a batch of its own.
    """
    detection_indices = (index for index, source in enumerate(sources) if source.boxes is None)
    for indices in itertools.chain(
        prefetch.iter_chunks(detection_indices, encoders.batch_size),
        ([index] for index, source in enumerate(sources) if source.boxes is not None),
    ):
        yield indices, encode_scene_batch(encoders, [sources[index] for index in indices])


def map_batches[Item, Result](
    encoders: EncoderSet,
    process_batch: Callable[[list[Item]], list[Result]],
    items: Iterable[Item],
    *,
    full_resolution: bool = False,
) -> Iterator[Result]:
    """Maps `process_batch` over batches of `items` in parallel threads, and chains the results.

    `process_batch` loads a batch of images and calls `encode_scenes` or `encode_scene_batch`. If it
    keeps them at `full_resolution`, as for tiles, fewer images are in memory at once.
    """
    batch_size, thread_count = encoders.batch_size, None
    if full_resolution:
        batch_size, thread_count = -(-batch_size // _MIN_TILES_PER_IMAGE), _FULL_RESOLUTION_THREADS
    batches = prefetch.iter_chunks(items, batch_size)
    return itertools.chain.from_iterable(
        prefetch.map_in_threads(process_batch, batches, thread_count)
    )


def get_head_modules(encoders: EncoderSet, *, with_proposer: bool) -> ImageModules:
    """Returns the modules that take precomputed feature maps, with no encoder."""
    return encoders.get_or_create(
        (ImageModules, with_proposer),
        lambda: ImageModules(encoders, (), with_proposer=with_proposer),
    )


def encode_scene_batch(encoders: EncoderSet, sources: Sequence[SceneSource]) -> SceneBatch:
    """Encodes up to `encoders.batch_size` images, or one source with user-supplied regions."""
    config, first_source = encoders.config, sources[0]
    # A batch is padded with copies of its last image. A single image is not padded.
    padding_count = encoders.batch_size - len(sources) if len(sources) > 1 else 0
    pil_images: list[Any] = [source.image for source in [*sources, *[sources[-1]] * padding_count]]
    detector_names = [DETECTOR] * needs_detection(
        config, has_regions=first_source.boxes is not None
    )
    feature_maps, canvases = _get_feature_maps(
        encoders, [*detector_names, *config.image_encoder_names], pil_images
    )
    inputs = ImageInputs({**feature_maps})
    if first_source.boxes is not None:
        given_regions = Regions.from_arrays(
            mask=np.ones(len(first_source.boxes), bool), boxes=first_source.boxes
        )
        inputs = inputs._replace(given_regions=jax.tree.map(_pad_regions, given_regions))
        if config.from_labels:
            queries = text.embed_strings(
                encoders, DETECTOR, list(map(normalize_text, first_source.labels))
            )
            inputs = inputs._replace(label_queries=_pad_regions(queries.astype(np.float32)))
    with_proposer = bool(detector_names) or config.from_labels
    modules = get_head_modules(encoders, with_proposer=with_proposer)
    encode = encoders.compile_function(encode_image, DETECTOR if with_proposer else None, modules)
    return SceneBatch(config, sources, encode(inputs), feature_maps.get(DETECTOR), canvases)


def _get_feature_maps(
    encoders: EncoderSet, names: Sequence[str], pil_images: Sequence[Image.Image]
) -> tuple[dict[str, FeatureMap], resizing.Canvases | None]:
    """Returns each encoder's cached or computed feature maps, and the canvases if any were used.

    The images are copied to the devices once, for all encoders.
    """
    feature_maps, canvases = {}, None
    # The largest input is first, because it sets the size of an image that exceeds a canvas.
    for name in sorted(names, key=lambda name: -encoders.get_image_encoder(name).size):
        encoder, encoder_key = encoders.get_image_encoder(name), encoders.get_cache_key(name)
        keys = [
            (encoder_key, encoder.resampling, _compute_image_digest(image))
            for image in (pil_images if encoder_key else ())
        ]
        cached_maps = [cache.read_entry("features", key) for key in keys]
        if cached_maps and all(values is not None for values in cached_maps):
            extents = np.stack([*map(encoder.compute_extent, pil_images)])
            feature_maps[name] = FeatureMap(np.stack(cached_maps), extents)  # type: ignore[arg-type]
            continue
        if encoders.device_batch_size == 1:  # On a CPU, Pillow resizes faster than XLA.
            pixels: Any = Pixels.from_images(pil_images, encoder)
        else:
            target_sizes = [*map(encoder.get_resized_size, pil_images)]
            if canvases is None:
                canvases = resizing.pad_to_canvases(pil_images, target_sizes, encoder.resampling)
                canvases = canvases._replace(values=transfer_batch(canvases.values))
            pixels = canvases._replace(target_sizes=np.array(target_sizes, np.int32))
        with encoders.in_flight_semaphore:
            feature_maps[name] = jax.block_until_ready(
                encoders.compile_function(compute_feature_map, name, encoder)(pixels)
            )
        if keys:
            for key, values in zip(keys, np.asarray(feature_maps[name].values), strict=True):
                cache.write_entry("features", key, values)
    return feature_maps, canvases


def _build_proposer(encoders: EncoderSet) -> RegionProposer:
    """Caches the noun queries on disk, because they take longer to encode than an image."""

    def embed_nouns() -> np.ndarray:
        return text.embed_strings(encoders, DETECTOR, NOUNS)

    signature, detector = encoders.get_file_signature(DETECTOR), encoders.detector
    queries = (
        cache.get_or_compute("features", (signature, NOUNS), embed_nouns)
        if signature
        else embed_nouns()
    )
    matcher = detector.matcher(encoders.config.detector_settings)
    return RegionProposer(detector.head, matcher, queries, encoders.config.regions)


def _pad_regions(array: np.ndarray) -> np.ndarray:
    """Pads an array of one image's user-supplied regions, and adds a batch axis of size 1."""
    padding_count = round_up_to_bucket(len(array), _MIN_PADDED_REGIONS) - len(array)
    return np.pad(array, [(0, padding_count)] + [(0, 0)] * (array.ndim - 1))[None]


def _compute_image_digest(image: Image.Image) -> str:
    digest = hashlib.sha256(repr(image.size).encode())
    for strip in images.iter_strips(image.size):
        digest.update(image.crop(strip).tobytes())
    return digest.hexdigest()[:32]
