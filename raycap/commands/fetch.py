"""`raycap fetch`: bring what a recipe needs into the user's caches."""

import re

from raycap.config import AuditConfig
from raycap.jvm.jars import BUNDLES, fetch_jars, jars_folder
from raycap.recipes import load_config
from raycap.text.parsers import fetch_parser


def fetch(name: str) -> str:
    """Fetch stanza's models, jars, SigLIP or all that a recipe needs, and say what is now here."""
    if name == "stanza":
        fetch_parser(name)
        return "the English models are ready"
    if found := re.fullmatch(r"stanza-([a-z]{2,4}(?:-[a-z]+)?)", name):
        fetch_parser("stanza", found[1])
        return f"the models for '{found[1]}' are ready"
    if name in BUNDLES:
        fetch_jars(name)
        return f"the jars are in {jars_folder()}"
    if name == "siglip":
        return f"{_fetch_siglip(AuditConfig())} is ready"
    config = load_config(name)
    if config.audit.drop:
        _fetch_siglip(config.audit)
    if not config.text.parser_model:
        fetch_parser(config.text.parser, config.text.language)

    from raycap.models.base import model_class

    model_class(config.model).encoder_class.from_config(config.encoder, config.model)
    return f"{config.model.base_name(config.encoder)} is ready"


def _fetch_siglip(config: AuditConfig) -> str:
    from raycap.models.vision.siglip import download_siglip

    download_siglip(config.model)
    return config.model
