"""The detector's default noun vocabulary, word lists, and singular and plural inflection."""

import functools
import re

# These keep COCO's spelling, so that a model trained on COCO labels accepts the detector's.
_COCO_NOUN_LIST = """
person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant,
stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe,
backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite,
baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork,
knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake,
chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear,
hair drier, toothbrush
"""

_EXTRA_NOUN_LIST = """
man, woman, boy, girl, child, baby, people, crowd, group of people, two people,
shirt, jacket, coat, sweater, vest, dress, skirt, pants, jeans, shorts, suit, uniform, swimsuit,
costume, apron, hat, cap, helmet, scarf, glasses, sunglasses, shoes, boots, gloves, bag,
hair, face, head, beard, mouth, hand, arm, leg, foot,
street, road, sidewalk, building, wall, window, door, fence, railing, stairs, floor, ground, stage,
bridge, sign, flag, pole, tent, store, counter, table, desk, shelf, cart, stroller, machine,
sky, water, wave, pool, beach, sand, snow, grass, field, tree, bush, flowers, rock, mountain, dirt,
guitar, drum, violin, piano, musical instrument, microphone, camera, toy, ball, stick, rope, tool,
food, drink, plate, pot, fruit, basket, box, bucket, paper, picture, statue, blanket, lamp, animal
"""

NOUNS = tuple(name.strip() for name in f"{_COCO_NOUN_LIST},{_EXTRA_NOUN_LIST}".split(","))
COCO_NOUNS = NOUNS[: _COCO_NOUN_LIST.count(",") + 1]

DETERMINERS = frozenset(["a", "an", "the", "all", "every", "each", "any"])
# The words after one of these describe the object's parts, location or related objects.
LINKING_WORDS = frozenset(
    re.findall(
        r"\w+",
        """
        in on at of with without by near next beside behind above below under over between from to
        inside outside that who which whose is are not
        """,
    )
)
# A class name never ends in one of these. A phrase that has one refers to a specific object.
MODIFIERS = frozenset(
    re.findall(
        r"\w+",
        """
        red green blue yellow purple pink brown black white grey gray beige golden silver dark light
        bright pale big large huge small little tiny tall short long wide narrow thin thick fat
        round old young new clean dirty empty full open closed wet dry shiny wooden striped fluffy
        furry blond blonde bald happy cute left right leftmost rightmost top bottom middle center
        centre front back foreground background side corner first second third last closest nearest
        farthest
        """,
    )
)

_IRREGULAR_PLURALS = {
    "person": "people",
    "man": "men",
    "woman": "women",
    "child": "children",
    "mouse": "mice",
    "goose": "geese",
    "foot": "feet",
    "tooth": "teeth",
    "knife": "knives",
    "leaf": "leaves",
    "shelf": "shelves",
    "scarf": "scarves",
    "calf": "calves",
    "wolf": "wolves",
    "bus": "buses",
    "tomato": "tomatoes",
    "potato": "potatoes",
    "cookie": "cookies",
    "hoodie": "hoodies",
    "brownie": "brownies",
    "movie": "movies",
    "smoothie": "smoothies",
    "beanie": "beanies",
    "series": "series",
    "taxi": "taxis",
    "sheep": "sheep",
    "fish": "fish",
}
_IRREGULAR_SINGULARS = {plural: singular for singular, plural in _IRREGULAR_PLURALS.items()}
# Nouns that have a plural ending but denote one object.
_INVARIANT_NOUN_PATTERN = re.compile(
    r"ss$|us$|is$|^..s$|^(sun|eye)?glasses$|^(pants|jeans|shorts|trousers|leggings|overalls|clothes"
    r"|goggles|headphones|binoculars|scissors|pliers|tongs|stairs|lens|canvas)$"
)


def pluralize(noun: str) -> str:
    if noun in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[noun]
    if re.search("(ss|us|x|ch|sh)$", noun):
        return f"{noun}es"
    return noun if noun.endswith("s") else re.sub("(?<=[^aeiou])y$", "ie", noun) + "s"


_NOUN_BY_PLURAL = {pluralize(noun): noun for noun in NOUNS if pluralize(noun) != noun}


@functools.lru_cache(2**16)  # Training calls this for every word of every sentence.
def singularize(name: str) -> str:
    """Singularizes the last word of a lower-case `name`: "wine glasses" gives "wine glass"."""
    prefix, space, word = name.rpartition(" ")
    if name in _NOUN_BY_PLURAL:
        return _NOUN_BY_PLURAL[name]
    if singular := _IRREGULAR_SINGULARS.get(word) or _NOUN_BY_PLURAL.get(word):
        return prefix + space + singular
    if _INVARIANT_NOUN_PATTERN.search(word):
        return name
    word = re.sub("(?<=..)ies$", "y", word)
    return prefix + space + re.sub("(?<=ch|sh|ss)es$|(?<=x)es$|(?<=..)s$", "", word)


def is_plural(phrase: str) -> bool:
    return singularize(phrase) != phrase
