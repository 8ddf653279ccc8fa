"""The decoding settings and dials of each kind of decoder."""

from raycap.config.capabilities import Capabilities, Dial

ATTRIBUTE_SETTINGS = {"attribute_beam", "attribute_gamma", "attribute_words"}
_COMMON = {"skeleton_beam", "skeleton_gamma", "skeleton_words", "no_repeat", "top_p", "temperature"}
# Those of Skeleton Key's Figure 4.
_GAMMA_PAIRS = ((-1.0, -1.0), (1.5, -1.0), (-1.0, 1.5), (1.5, 1.5))
_FLAT_GAMMAS = (-1.0, -0.5, 0.5, 1.5)


def capabilities_of(flat: bool, paragraphs: bool, attention: bool) -> Capabilities:
    settings, dials = frozenset(_COMMON), {}
    if paragraphs:
        settings |= {"stop_threshold", "sentences"}
        dials["stop_threshold"] = Dial("Sentences", "fewer", "more", "stop at", 0, 1, 0.01, (0, 1))
    if flat:
        dials["skeleton_gamma"] = Dial("Length", "shorter", "longer")
        examples = tuple({"skeleton_gamma": gamma} for gamma in _FLAT_GAMMAS)
    else:
        settings |= ATTRIBUTE_SETTINGS | {"candidates"}
        dials["skeleton_gamma"] = Dial("Objects", "fewer things", "more things")
        dials["attribute_gamma"] = Dial("Detail", "plain", "richly described")
        examples = tuple({"skeleton_gamma": s, "attribute_gamma": a} for s, a in _GAMMA_PAIRS)
    kind = f"{'flat' if flat else 'skeleton-attribute'} {'paragraph ' * paragraphs}captioner"
    return Capabilities(kind, settings, dials, examples, attributes=not flat, attention=attention)
