"""Settings for judging captions against their images."""

from raycap.config.section import Section, Share


class AuditConfig(Section):
    model: str = "google/siglip2-base-patch16-224"
    """The [SigLIP model](audit.md#the-model) of `audit`, `audit.drop` and `score --siglip`: a hub
    id or a folder"""
    drop: Share = 0.0
    """Share of the training captions to [leave out](audit.md#dropping-captions-in-a-run): those
    that score worst"""
