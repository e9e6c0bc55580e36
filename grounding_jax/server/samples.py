"""The page's sample images and queries. `photos/README.md` credits the images."""

from pathlib import Path

IMAGE_DIRECTORY = Path(__file__).parent / "photos"

# Each query is (mode, text). Clicking an image runs its first query. The pretrained models get them
# right by a wide margin, which tests/server/test_samples.py checks.
QUERIES = {
    "astronaut.jpg": [
        ("one", "the flag left of the woman in an orange suit"),
        ("caption", "A woman sits between a flag and a model rocket"),
        ("every", "a zebra"),
    ],
    "coins.jpg": [("every", "coins"), ("one", "the coin at the bottom right")],
    "coffee.jpg": [
        ("one", "the coffee in the cup"),
        ("caption", "a cup of coffee"),
        ("every", "a bicycle"),
    ],
}
