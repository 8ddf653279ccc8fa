"""`raycap fetch`: bring what a recipe needs into the user's caches."""

from raycap.recipes import load_config
from raycap.text.parsers import fetch_stanza


def fetch(name: str) -> str:
    """Fetch stanza's models or all that a recipe needs, and say what is now on this machine."""
    if name == "stanza":
        fetch_stanza()
        return "the English models are ready"
    config = load_config(name)
    if config.text.parser == "stanza" and not config.text.parser_model:
        fetch_stanza()

    from raycap.models.encoder import Encoder

    Encoder.by_name(config.encoder)
    return f"{config.encoder.name} is ready"
