"""The ways to say each meaning in the other splits, which training never sees.

No predicate, phrase, negation, frame or clause here can come out of `training_wording.py`.
"""

from .wording import ACROSS, DOWN, Wording, for_sides

HELD_OUT = Wording(
    predicates={
        **for_sides(
            "SIDE",
            ACROSS,
            "(over on|off to|over at) {the}SIDE",
            "(toward|towards) {the}SIDE( end|)",
            "positioned (furthest|farthest) SIDEward",
            "at {the}SIDE end of {the}(scene|frame)",
        ),
        **for_sides("SIDE", DOWN, "(toward|towards) {the}SIDE( of the frame|)"),
        "middle": ["(midway along|at the center of) {the}line"],
        **for_sides(
            "counted_from_SIDE",
            ACROSS,
            "{nth} (counting|when counted|if you count) from {the}SIDE",
            "in {nth} (place|position) from {the}SIDE",
        ),
        **for_sides("counted_from_SIDE", DOWN, "{nth} counting from {the}SIDE"),
        "largest": ["(bigger|larger) than the rest", "greatest in size"],
        "smallest": ["smaller than the rest", "tiniest in size"],
        "front": ["(nearest|closest to) {the}(lens|photographer)"],
        "back": ["(deepest in|toward the back of) {the}scene"],
        "nearest": [
            "(lying|situated|positioned) (nearest|closest to) {a}",
            "(closer|nearer) than any other to {a}",
            "(adjacent|in closest proximity) to {a}",
        ],
        "farthest": [
            "(lying|situated|positioned) (farthest|furthest) off from {a}",
            "(farther|further) than any other from {a}",
            "(most distant|furthest removed) from {a}",
        ],
        **for_sides("SIDE_of", ACROSS, "(one step|one place|just off) to {the}SIDE of {a}"),
        **for_sides("anywhere_SIDE_of", ACROSS, "(over on|off to|toward) {the}SIDE of {a}"),
        "anywhere_top_of": ["(further up than|up above) {a}"],
        "anywhere_bottom_of": ["(further down than|down below) {a}"],
        "top_of": ["one (step|place) (above|up from) {a}"],
        "bottom_of": ["one (step|place) (below|down from) {a}"],
        "between": ["(sandwiched|midway) between {a} and {b}", "flanked by {a} and {b}"],
        "inside": ["(contained in|resting on|enclosed by) {a}"],
        "around": ["(together with|in possession of|enclosing) {a}"],
    },
    phrases={
        **for_sides("SIDE", ACROSS, "{the}(outermost SIDE|SIDEward|very SIDEmost) {x}"),
        **for_sides(
            "counted_from_SIDE",
            ACROSS,
            "{the}{nth} {x} (counting|when you count|as counted) from {the}SIDE",
        ),
        "largest": ["{the}(most massive|very biggest) {x}"],
        "smallest": ["{the}(tiniest|very smallest) {x}"],
        "front": ["{the}foremost {x}"],
        "back": ["{the}(rearmost|hindmost) {x}"],
        "farthest": ["{the}most distant {x} from {a}"],
    },
    structures=[
        "{phrase}",
        "{the}{x} {predicate}",
        "{the}{x} {predicate}",
        "whichever {x} is {predicate}",
        "{the}{x} (visible|we can see|that happens to be) {predicate}",
    ],
    plain_structures=["{phrase}", "{the}{x} {predicate}"],
    negations=[
        "whichever {x} (is not|isn't) {predicate}",
        "{the}{x} (which isn't|we don't see|that is definitely not) {predicate}",
        "{the}{x} other than the one {predicate}",
    ],
    frames={
        "sentence": ["(I am interested in|what I have in mind is|my pick is) {it}."],
        "question": [
            "(whereabouts is|where exactly is|have you spotted) {it}?",
            "(are you able to|any chance you could) (highlight|spot|indicate) {it}?",
        ],
        "request": [
            "(highlight|outline|single out|track down|search for) {it}",
            "(kindly indicate|help me spot|go ahead and tag) {it}(, thanks|.)",
        ],
    },
    clauses={"question": ["among these {xs}, which would you say is {not}{predicate}?"]},
    synonyms={},
)
