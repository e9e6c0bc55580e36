"""Sentence templates and synonyms for the train split."""

from .wording import HORIZONTAL_SIDES, VERTICAL_SIDES, Wording, expand_sides, format_alternatives

_IMAGE_NOUN = "(photo|picture|image|pic|shot|photograph|view|snapshot)"

# Many filler words that do not affect the target, so that a model learns to ignore unseen ones.
VERB = format_alternatives("""
    find, show, show me, locate, select, pick, pick out, mark, get, detect, identify, choose,
    circle, box, segment, label, annotate, crop, crop out, isolate, flag, frame, ring, trace,
    underline, pinpoint, point to, point at, point out, look for, look at, look up, click on,
    tap on, give me, zoom in on, focus on, home in on, seek out, hunt for, pull up, bring up,
    call out, check out, take, grab, fetch, return, display, reveal, discover, recognize,
    notice, observe, watch, follow, target, capture, extract, localize, ground, emphasize,
    light up, paint, blur, hide, remove, erase, cut out, mask, measure, examine, inspect,
    consider, study, describe, name, lead me to, go to
""")
REQUEST_PREFIX = format_alternatives("""
    please, Please, now, ok, okay, hi, hey, hello, so, well, next, just, quickly, simply, also,
    then, try to, be sure to, I want you to, I need you to, I'd like you to, your task is to,
    you should, let's, we have to, do me a favor and, be so good as to, if possible,
    when you can, help us
""")
_REQUEST_SUFFIX = format_alternatives("""
    please, for me, for us, now, here, again, quickly, if you can, if you would, if possible,
    thank you, cheers, ok?, will you?, as best you can, for my report, when ready
""")
_STATEMENT_PREFIX = format_alternatives("""
    I mean, I want, I need, I am looking for, I'm after, we want, I'd like to see,
    I'm thinking of, I care about, I am asking about, we are talking about, I refer to,
    I choose, I lost, I can't find, I'm curious about, I was wondering about,
    my question is about, our focus is on, it is, it's, this is, that is, there is,
    the target is, the answer is, the subject is, my choice is, your goal is, what I want is,
    what matters is, the one I mean is, the thing to find is, all I need is
""")
_CONNECTIVE = format_alternatives("""
    that is, that's, which is, that is, that appears, that you see, seen, shown, pictured,
    found, located, placed, standing, sitting, appearing, showing, that sits, that stands,
    that lies, that seems to be, that looks to be, that is clearly, that is currently,
    you will find, I see, there, over there
""")

TRAINING_WORDING = Wording(
    predicates={
        **expand_sides(
            "SIDE",
            HORIZONTAL_SIDES,
            "(on|to|at) {the}SIDE",
            "on {the}SIDE",
            "on {the}SIDE( side| hand side|-hand side)",
            f"(on|at|in) {{the}}SIDE (side|part|edge) of {{the}}{_IMAGE_NOUN}",
            "(on|at|to) {the}(far|very|extreme) SIDE",
            "(farthest|furthest|most|more|further) (to the |on the |)SIDE",
            "(all the way|way over|way) (to|on) {the}SIDE",
            "(SIDEmost|SIDE most|far SIDE|SIDE)",
            "(closest|nearest) to {the}SIDE (edge|side|border)",
            "(on|to) (our|your|my) SIDE",
            "first from {the}SIDE",
            "(more|farther|further) (to the |)SIDE than the others",
            "(near|by|along|around|close to) {the}SIDE( side| edge| margin|)",
            "(SIDEish|SIDE-hand|SIDEhand|SIDE of the others)",
        ),
        "top": ["(at|on|near) {the}(very |)top", "(highest|higher|up top|topmost|highest up)"],
        "bottom": ["(at|on|near) {the}(very |)bottom", "(lowest|lower|down low|lowest down)"],
        "middle": [
            "in {the}(middle|center|centre)",
            "in {the}(middle|center) of {the}(row|group)",
            "(in between|between) {the}others",
            "neither (on the |)left nor (on the |)right",
        ],
        **expand_sides(
            "counted_from_SIDE",
            HORIZONTAL_SIDES,
            "{nth} from {the}SIDE",
            "{nth} (in from|over from|starting from|starting at|on) {the}SIDE",
            "{nth} from {the}SIDE (side|edge|end)",
            "{nth} (in line|in the row|in order|along|beginning|if you start|as seen) "
            "from {the}SIDE",
            "{nth} (going |reading |from |)SIDE to OTHER",
            "{nth} (farthest|furthest|most) (to the |)SIDE",
        ),
        **expand_sides("counted_from_SIDE", VERTICAL_SIDES, "{nth} (from|starting at) {the}SIDE"),
        "largest": [
            "(the |)(biggest|largest|bigger|larger)( of all| by far| overall||)",
            "(big|large|huge|giant)",
            "(bigger|larger) than the others",
            "(largest|biggest) in (size|area)",
        ],
        "smallest": [
            "(the |)(smallest|smaller|littlest)( of all| by far| overall||)",
            "(small|little|tiny|tinier)",
            "(smaller|tinier) than the others",
            "(smallest|least) in (size|area)",
        ],
        "front": [
            "(in front|up front|in the front|in the foreground|at the front)",
            "(closest|nearest|closer|nearer)( to us| to the camera| to the viewer| to you|)",
        ],
        "back": [
            "(in back|in the back|in the background|at the back|in the distance|at the rear)",
            "(farthest|furthest|farther|further) (back|away|from us|from the camera)",
        ],
        "nearest": [
            "(closest|nearest|closer|nearer) to {a}",
            "(closest|nearest) to {a}",
            "(nearest|near|by|beside|close to|next to) {a}",
            "(standing|sitting|located|placed) (closest to|nearest to|next to) {a}",
            "(at|with) {the}(shortest|smallest|least) distance (to|from) {a}",
            "least far from {a}",
            "(closer|nearer) to {a} than the others",
            "(closest|nearest) (of all |in distance |in space )to {a}",
            "(alongside|neighboring|close by|right next to|right by|at the side of) {a}",
        ],
        "farthest": [
            "(farthest|furthest|farther|further) (away |)from {a}",
            "(farthest|furthest) from {a}",
            "(far|far away|away|a long way|most remote) from {a}",
            "(standing|sitting|located|placed) (farthest|furthest) from {a}",
            "(at|with) {the}(longest|largest|greatest) distance (to|from) {a}",
            "least (close|near) to {a}",
            "(farther|further) from {a} than the others",
            "(farthest|furthest) (of all|in distance|apart|out) from {a}",
        ],
        **expand_sides(
            "SIDE_of",
            HORIZONTAL_SIDES,
            "(just|directly|immediately) (to the |on the |)SIDE of {a}",
            "(first|next) (to|on) {the}SIDE of {a}",
            "(next to|beside) {a} on (its|the) SIDE",
            "(just|directly) (to|on) {the}SIDE side of {a}",
        ),
        **expand_sides(
            "anywhere_SIDE_of",
            HORIZONTAL_SIDES,
            "(to|to|on|at) {the}SIDE of {a}",
            "(somewhere |further |)SIDE of {a}",
            "(to|on) {the}SIDE (side|hand side) of {a}",
        ),
        "anywhere_top_of": ["(above|over|higher than) {a}"],
        "anywhere_bottom_of": ["(below|under|beneath|lower than) {a}"],
        "top_of": ["(just|directly|immediately) (above|over) {a}"],
        "bottom_of": ["(just|directly|immediately) (below|under|underneath|beneath) {a}"],
        "between": ["(between|in between|in the middle of) {a} and {b}"],
        "inside": ["(in|on|inside|within|inside of|on top of|in front of) {a}", "(in|on) {a}"],
        "around": ["(with|holding|carrying|having|containing|around) {a}", "with {a}"],
    },
    phrases={
        **expand_sides(
            "SIDE",
            HORIZONTAL_SIDES,
            "{the}(SIDE|SIDEmost|SIDE most|far SIDE|SIDE-most|SIDE side|SIDE hand) {x}",
            "{the}(SIDE|SIDEmost) {x}",
            "{the}(first|last) {x} on {the}SIDE",
        ),
        "top": ["{the}(top|upper|topmost|highest|uppermost|higher) {x}"],
        "bottom": ["{the}(bottom|lower|bottommost|lowest) {x}"],
        "middle": ["{the}(middle|center|centre|central) {x}"],
        **expand_sides(
            "counted_from_SIDE",
            HORIZONTAL_SIDES,
            "{the}{nth} {x} (from|from|on|in from|starting from) {the}SIDE",
            "{the}{nth} {x} (in line|in the row|in order|along|if you start|as seen) "
            "from {the}SIDE",
            "{the}{nth} (SIDEmost|from SIDE) {x}",
            "{the}{nth} {x}(,|) (going |from |)SIDE to OTHER",
        ),
        **expand_sides("counted_from_SIDE", VERTICAL_SIDES, "{the}{nth} {x} from {the}SIDE"),
        "largest": [
            "{the}(biggest|largest|bigger|larger|big|large|huge|giant|hugest|bulkiest|enormous) {x}"
        ],
        "smallest": [
            "{the}(smallest|smaller|small|little|littlest|tiny|tinier|mini|miniature|teeniest) {x}"
        ],
        "front": ["{the}(front|closest|nearest|closer|foreground|near|frontmost) {x}"],
        "back": ["{the}(back|farthest|furthest|background|far|rear|distant) {x}"],
        "nearest": ["{the}(closest|nearest|closer) {x} to {a}"],
        "farthest": ["{the}(farthest|furthest|farther) {x} (away |)from {a}"],
    },
    structures=[
        *["{phrase}", "{the}{x} {predicate}"] * 4,
        *[f"{{the}}{{x}} {_CONNECTIVE} {{predicate}}"] * 2,
        "(that|this|whatever|any|a) {x} (that is |){predicate}",
        "{the}{x}(,| -) (the one |it is |){predicate}",
        "{predicate}, {the}{x}",
    ],
    plain_structures=["{phrase}", "{the}{x} {predicate}", "{the}{x} (that is |){predicate}"],
    negations=[
        *["{the}{x} (that is not|that isn't|that's not|which is not|not|not) {predicate}"] * 4,
        "{the}{x}(,|) but not (the one |){predicate}",
        "{the}{x} (that you do not see|that doesn't appear|that does not stand) {predicate}",
        "(that|whatever|a) {x} (that is clearly not|that is never|that cannot be|not shown) "
        "{predicate}",
        "{the}other {x}(,|) not (the one |){predicate}",
        "not {phrase}(, the other one| but the other|, the other|)",
        "(any|a|the) {x} (except|besides|apart from|rather than|instead of) the one {predicate}",
        "(ignore|skip|forget) {phrase}(,| and) (take |pick |)the other( one|)",
    ],
    frames={
        "sentence": [
            *[f"{_STATEMENT_PREFIX} {{it}}(.|)"] * 4,
            "{it} is (what I want|the one|the one I mean|what we need|my target)(.|)",
        ],
        "question": [
            *["(where is|Where is|where's|which one is|which is|what is|what about) {it}(?|?|)"]
            * 2,
            f"(can|could|would|will|Can|Could) you (please |maybe |possibly |||){VERB} {{it}}?",
            f"(is it possible to|how do I|can we|shall we|why not|do you want to) {VERB} {{it}}?",
            f"(where is|Where is|do you see|is there|did you notice) {{it}} in this {_IMAGE_NOUN}?",
            "(do you know|can you tell me|any idea|who knows|I wonder) where {it} is?",
            "where (can|do|would|might|should) (I|we|one) (find|see) {it}?",
            "(where precisely|just where|so where|in what place|where in the photo) is {it}?",
        ],
        "request": [
            "(find|show me|locate|Find|Show me|point to|select) {it}(.||)",
            *[f"{VERB} {{it}}(.||)", f"{REQUEST_PREFIX} {VERB} {{it}}(.||)"] * 2,
            f"{VERB} {{it}}(,|) {_REQUEST_SUFFIX}",
            f"{REQUEST_PREFIX} {VERB} {{it}}, {_REQUEST_SUFFIX}",
            f"{VERB} {{it}} in (the|this) {_IMAGE_NOUN}",
            "(draw|put|place) a (box|rectangle|bounding box|marker) (around|on) {it}",
            "(tell me where|show me where|say where) {it} is",
            "(give|report|output) the (location|position|coordinates|box) of {it}",
        ],
    },
    clauses={
        "question": [
            "(which|Which|what) {x} is {not}{predicate}?",
            "which (one |)of the {xs} is {not}{predicate}?",
        ],
        "sentence": [
            "(the|a|one|my) {x} is {not}{predicate}(.|)",
            "(of|among|out of|from) (the|all the|these) {xs}(,|) the one {not}{predicate}",
        ],
    },
    synonyms={
        "thing": ["object", "item"],
        "person": ["human", "individual", "figure"],
        "airplane": ["plane", "aeroplane", "aircraft"],
        "backpack": ["rucksack"],
        "bicycle": ["bike", "cycle"],
        "boat": ["vessel"],
        "car": ["automobile"],
        "cat": ["kitty"],
        "cell phone": ["phone", "cellphone", "mobile phone"],
        "chair": ["seat"],
        "couch": ["sofa"],
        "dining table": ["table"],
        "dog": ["doggy", "pooch"],
        "donut": ["doughnut"],
        "fire hydrant": ["hydrant"],
        "handbag": ["purse"],
        "hot dog": ["hotdog"],
        "laptop": ["laptop computer", "computer"],
        "motorcycle": ["motorbike"],
        "potted plant": ["plant", "houseplant"],
        "refrigerator": ["fridge"],
        "remote": ["remote control", "controller"],
        "sports ball": ["ball"],
        "baseball bat": ["bat"],
        "baseball glove": ["glove", "mitt"],
        "suitcase": ["piece of luggage"],
        "teddy bear": ["teddy", "stuffed animal"],
        "tennis racket": ["racket", "racquet"],
        "tie": ["necktie"],
        "tv": ["television", "screen", "monitor"],
        "wine glass": ["glass"],
    },
)
