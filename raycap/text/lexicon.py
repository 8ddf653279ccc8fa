"""Word lists for the places where a newspaper-trained parser misreads captions.

The lists are model-written. Changing one means raising `decompose.RULES_VERSION`.
"""

_IRREGULAR_PLURALS = {
    **{word: word for word in ("fish", "sheep", "deer", "people")},
    **{"man": "men", "woman": "women", "child": "children", "mouse": "mice", "foot": "feet"},
    **{"leaf": "leaves", "knife": "knives", "tooth": "teeth", "goose": "geese"},
}


def plural(noun: str) -> str:
    """A noun that looks plural already stays as it is."""
    ends_as_plural = noun.endswith("s") and not noun.endswith(("ss", "us"))
    if ends_as_plural or noun in _IRREGULAR_PLURALS.values():
        return noun
    return _IRREGULAR_PLURALS.get(noun) or _with_s(noun)


def _with_s(word: str) -> str:
    if word.endswith("y") and word[-2:-1] not in "aeiou":
        return word[:-1] + "ies"
    return word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _nouns(text: str) -> frozenset[str]:
    return frozenset(form for word in text.split() for form in (word, plural(word)))


ARTICLES = _words("a an the")
DETERMINERS = ARTICLES | _words("his her its their my your our some another several")
CONJUNCTIONS = _words("and or but &")
AUXILIARIES = _words("is are was were has have")
PREPOSITIONS = _words(
    """of in on at with to by for from into onto near beside behind under underneath atop
    through across along alongside around over above below beneath between against toward
    towards during among amongst amid past"""
)
NEVER_HEADS = CONJUNCTIONS | AUXILIARIES | _words("while whilst of with in on at to from")
# Words that follow a noun phrase and get pulled into it.
TRAILERS = _words(
    """next outside inside outdoors indoors together alone nearby underwater upside down up
    away close full else high"""
)

COLOURS = _words(
    """black white red green blue yellow brown gray grey orange pink purple tan beige gold
    golden silver maroon navy teal turquoise violet blond blonde dark colored coloured"""
)
# Adjectives that parsers tag as nouns, and nouns that they tag as adjectives.
MODIFIERS = COLOURS | _words(
    """plaid striped young little small large big old wooden metal plastic tall long short tiny
    huge giant wide narrow thin thick low new modern bright colorful beautiful pretty cute
    happy elderly older younger smaller larger clean dirty empty busy quiet calm clear wet dry
    hot cold warm fresh ripe fancy shiny rusty grassy rocky sandy snowy sunny cloudy rainy muddy
    leafy lush fluffy furry shaggy nice neat tidy messy spacious lone shirtless rural urban"""
)
NOUNS = _words("t-shirt tshirt sweatshirt top uniform suit jersey vest outfit bikini hoodie")

ACTOR = _words(
    """man woman boy girl child kid person guy lady baby toddler teenager adult couple crowd
    group family player worker rider surfer skier skater skateboarder snowboarder biker cyclist
    bicyclist climber hiker dog puppy cat kitten horse cow bird bear elephant giraffe zebra
    animal someone somebody"""
)
ACTORS = frozenset(map(_with_s, ACTOR)) | _words("men women children people sheep cattle")

VERB = _words(
    """run jump walk sit stand play ride hold look watch wear climb swim catch throw carry eat
    drink smile pose wait leap lie lay sleep rest fly swing slide splash chase race dance sing
    talk kick hit surf skate paddle pull push lean hang stare graze perform work read cook wave
    drive fight wrestle roll shake take make cross dive laugh gather kiss hug"""
)
VERBS = frozenset(map(_with_s, VERB))
PARTICIPLES = _words("dressed covered filled parked topped seated stacked surrounded lined")

# Words in -ing that are nouns even straight after another noun: "a brick building".
ING_NOUNS = _words(
    """building clothing painting wedding railing setting meeting opening landing drawing
    gathering ceiling clearing evening morning awning earring sibling dwelling outing carving
    flooring carpeting frosting icing topping dressing pudding dumpling duckling lighting
    lettering netting padding seating siding bedding scaffolding fencing crossing something
    anything nothing everything viking lightning"""
)
# Words in -ing that name a kind of thing: "an ice skating rink".
ING_MODIFIERS = _words(
    """parking dining living shopping swimming bathing skating climbing fishing bowling boxing
    racing diving sewing vending washing cutting serving baking frying training wrestling
    wading rocking folding batting camping"""
)

# What a person or an animal is "in" or "with": attributes that follow their noun.
WORN = COLOURS | _nouns(
    """shirt t-shirt tshirt sweatshirt sweater jacket coat vest hoodie top tank blouse dress skirt
    suit swimsuit wetsuit snowsuit bikini trunks shorts pants jeans trousers overalls uniform jersey
    outfit costume clothes clothing gear attire robe gown apron pajamas leotard hat cap helmet
    beanie headband bandanna bandana scarf tie mask glove boot shoe sneaker sandal sock sunglasses
    glasses goggles backpack collar harness muzzle hair beard mustache moustache mohawk ponytail
    pigtail dreadlock tattoo piercing earring necklace fur spot stripe marking"""
)
# Here the second noun is the thing, and "a cup of" says how much of it.
AMOUNTS = _nouns(
    """cup glass bottle mug can bowl plate tray box bag basket bucket piece slice loaf pile stack
    heap bunch bouquet pair couple group crowd herd flock pack team row line body patch stretch"""
)

# The chunker's word classes, which let it generalise to words that its trees lack.
WORD_CLASSES = {
    "determiner": DETERMINERS,
    "preposition": PREPOSITIONS,
    "trailer": TRAILERS,
    "modifier": MODIFIERS,
    "actor": ACTOR,
    "actors": ACTORS,
    "verb": VERB,
    "verbs": VERBS,
    "participle": PARTICIPLES,
    "ing-noun": ING_NOUNS,
    "ing-modifier": ING_MODIFIERS,
}
