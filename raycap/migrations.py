"""raycap's own stored files: their format versions, and how each version becomes the next.

A migration is a pure function of a file's content. Reading migrates in memory, so a read-only
model opens, and the rest of raycap knows only the newest version.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raycap.errors import RaycapError

if TYPE_CHECKING:  # The config imports this, and a model should not need pyarrow for that.
    from raycap.storage import Location

Content = dict[str, Any]

# For each setting that stored files may lack: the value that does what raycap did without it.
# Every migration of a file with settings fills them in, so a new one needs only its entry here and
# a version of those files that no release has written.
# A fingerprint leaves out a setting that has this value, so that stored keys still match. These
# values are no defaults, and never change.
WHEN_ABSENT: dict[str, Content] = {
    "data": {
        "split_folders": False,
        "skip_flagged": False,
        "clean": False,
        "split_files": False,
        "text_lines": None,
        "mix_levels": True,
    },
    "text": {"language": "en", "written": False, "rare_words": False, "detokenize": False},
    "encoder": {"pooled": False, "bf16": False, "int8": False},
    "skeleton_key": {
        "family": "skeleton_key",
        "sequence": "lstm",
        "layers": 2,
        "heads": 4,
        "tie_embeddings": False,
        "attribute_context": False,
        "trailing_attributes": False,
        "grows_with_data": False,
        "word_cosines": False,
    },
    "phase": {
        "samples": 5,
        "temperature": 0.6,
        "reference_weight": 0.05,
        "pairs_weight": 0.0,
        "label_smoothing": 0.0,
        "scheduled_sampling": 0.0,
        "warmup": 0.0,
        "cosine": False,
        "average": 0.0,
    },
    "decode": {
        "candidates": 1,
        "no_repeat": 0,
        "repeat_penalty": 0.0,
        "top_p": 0.0,
        "temperature": 1.0,
        "prompt": None,
        "max_tokens": None,
        "plain": False,
        "max_chars": None,
        "ban": (),
        "require": (),
        "prefix": None,
    },
    "tune": {"words": None, "words_within": 0.5},
}
# A stored encoder needs neither switch: its folder has the network and the statistics they chose.
_REMOVED_IN_2 = {"data": {"heic"}, "encoder": {"vision_only", "as_published"}}


def _section(name: str, settings: Any) -> Any:
    """A stored section, with the settings that came later and without those that are gone."""
    if not isinstance(settings, dict):
        return settings  # Damaged, which validation will explain.
    removed = _REMOVED_IN_2.get(name, ())
    return WHEN_ABSENT.get(name, {}) | {k: x for k, x in settings.items() if k not in removed}


def _config_settings(config: Content) -> Content:
    names = ("data", "text", "encoder", "decode", "tune")
    migrated = config | {name: _section(name, config.get(name, {})) for name in names}
    match config:
        case {"model": dict(model)}:
            migrated["model"] = _section(model.get("family", "skeleton_key"), model)
    match config:
        case {"train": {"phases": list(phases)} as train}:
            migrated["train"] = train | {"phases": [_section("phase", x) for x in phases]}
    return migrated


def _run_1_to_2(record: Content) -> Content:
    return {"adapted": {}, "recipe": None, "settings": None} | record


def _model_settings(description: Content) -> Content:
    family = description.get("family", "skeleton_key")
    settings = _section(str(family), description.get("model"))
    return description | {"family": family, "model": settings}


def _decoding_settings(settings: Content) -> Content:
    return dict(_section("decode", settings))


def _encoder_1_to_2(description: Content) -> Content:
    is_vlm = "why_plain" in description
    added = {"quantizes": False} if is_vlm else {}
    return added | description | {"config": _section("encoder", description.get("config"))}


def _vocabularies_1_to_2(vocabularies: Content) -> Content:
    return {"rare": {}, "style": None} | vocabularies


def _state_1_to_2(state: Content) -> Content:
    match state:
        case {"position": dict(position)}:
            return state | {"position": {"micro_batches": []} | position}
    return state  # Damaged, which its reader will explain.


def _confidence_1_to_2(calibration: Content) -> Content:
    """It was fitted without word cosines, so their weight is 0."""
    match calibration:
        case {"probit": {"weights": list(weights)} as probit}:
            return calibration | {"probit": probit | {"weights": [*weights, 0.0]}}
    return calibration  # Damaged, which its reader will explain.


# By file name. The first function makes version 2 of version 1, and so on. Other files are at 1.
_MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {
    "config.yaml": [_config_settings, _config_settings],
    "run.json": [_run_1_to_2],
    "model.json": [_model_settings, _model_settings],
    "decoding.json": [_decoding_settings, _decoding_settings],
    "encoder.json": [_encoder_1_to_2],
    "vocabularies.json": [_vocabularies_1_to_2],
    "state.json": [_state_1_to_2],
    "confidence.json": [_confidence_1_to_2],
}


def format_version(name: str) -> int:
    """The version in which a file of that name is written."""
    return 1 + len(_MIGRATIONS.get(name, []))


def migrate(name: str, content: Any, source: object) -> Content:
    """A file's content in the newest version, less its `format_version`. Errors name `source`."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise RaycapError(f"{source}: has no format_version, so raycap did not write it.")
    if version > format_version(name):
        raise RaycapError(
            f"{source}: has format version {version}, and this raycap reads up to "
            f"{format_version(name)}. Upgrade raycap."
        )
    migrated = {key: value for key, value in content.items() if key != "format_version"}
    for step in _MIGRATIONS.get(name, [])[version - 1 :]:
        migrated = step(migrated)
    return migrated


def scored_decoding(scores: Content) -> Content:
    """The decoding settings in a `scores.json`, which may lack those that came later."""
    return _decoding_settings(scores["decoding"])


def read_stored(file: "Location") -> Content:
    return migrate(file.name, file.read_json(), file)


def write_stored(file: "Location", content: Content, indent: int | None = 1) -> None:
    file.write_json({"format_version": format_version(file.name)} | content, indent=indent)
