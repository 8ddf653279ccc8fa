"""What goes over HTTP. The OpenAPI description is made from these types."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from raycap.config import Dial, Section

LISTS = "ban", "require"  # The settings that a request may give more than once.


def _setting(least: float, most: float, meaning: str) -> Any:
    return Field(None, ge=least, le=most, description=f"{meaning} By default, as tuned.")


def _phrases(meaning: str) -> Any:
    return Field(None, description=f"{meaning} Repeat the field, or put commas between them.")


class RequestSettings(Section):
    """A request's settings. The ranges are narrower than a run's, to bound what one can cost."""

    skeleton_gamma: float | None = _setting(-10, 10, "Higher names more things.")
    attribute_gamma: float | None = _setting(-10, 10, "Higher describes each thing more.")
    skeleton_beam: int | None = _setting(1, 10, "The skeleton's beam size.")
    attribute_beam: int | None = _setting(1, 5, "The attributes' beam size.")
    skeleton_words: int | None = _setting(1, 40, "The longest skeleton of a sentence.")
    attribute_words: int | None = _setting(0, 8, "The most attributes of a word.")
    stop_threshold: float | None = _setting(0, 1, "Higher writes more sentences.")
    sentences: int | None = _setting(1, 10, "The most sentences of a paragraph.")
    candidates: int | None = _setting(1, 10, "Skeletons to rank with their attributes.")
    no_repeat: int | None = _setting(0, 10, "Keeps runs of this many words from recurring.")
    repeat_penalty: float | None = _setting(0, 100, "The cost of a word that is already there.")
    top_p: float | None = _setting(0, 1, "Above 0, samples from this much of the probability.")
    temperature: float | None = _setting(0.01, 100, "Of that sampling.")
    prompt: str | None = Field(None, max_length=1000, description="A vlm model's instruction.")
    max_tokens: int | None = _setting(1, 256, "The most tokens of a vlm model's caption.")
    plain: bool | None = Field(None, description="Lower case, without punctuation.")
    max_chars: int | None = Field(None, ge=1, le=10_000, description="The most characters.")
    ban: list[str] | None = _phrases("Words or phrases that the caption does not hold.")
    require: list[str] | None = _phrases("Words or phrases that the caption holds.")
    prefix: str | None = Field(None, description="The text that the caption starts with.")
    n_best: int | None = Field(None, ge=1, le=10, description="Also list this many, with scores.")
    attention: bool = Field(False, description="Also say where the model looked for each word.")


class Attention(BaseModel):
    box: tuple[float, float, float, float] = Field(
        description="What the maps cover: left, top, right and bottom, as fractions of the "
        "upright image's width and height."
    )
    maps: list[list[list[float]]] = Field(
        description="For each skeleton word, rows of weights that add up to 1."
    )


class _Caption(BaseModel):
    caption: str
    skeleton: list[str]
    attributes: list[list[str]] = Field(description="The words before each skeleton word.")
    confidence: float = Field(
        description="From 0 to 1. If `calibrated`, the estimated chance that the caption is "
        "better, by CIDEr, than the model's median validation caption."
    )
    calibrated: bool = Field(description="If not, `confidence` only ranks this model's captions.")
    keywords: list[str] = Field(description="The things that the caption names.")


class Scored(_Caption):
    score: float = Field(description="The log-probability, plus γ for each word.")


class Captioned(_Caption):
    key: str = Field(description="For GET /caption/{key}, which does not encode the image again.")
    attention: Attention | None = Field(description="Null unless asked for, and the model has it.")
    n_best: list[Scored] | None = Field(description="Null unless asked for.")


class About(BaseModel):
    family: str
    decoder: Literal["skeleton", "flat"]
    level: Literal["sentence", "paragraph"]
    attention: bool
    settings: dict[str, int | float] = Field(description="Those that this model reads.")
    constraints: list[str] = Field(description="The constraints that this model can hold to.")
    dials: dict[str, Dial] = Field(description="The settings that lengthen captions as they rise.")
    dials_measured: bool = Field(
        description="Whether the dials' ranges were measured on validation images. If not, "
        "GET /dials/{key} measures them on one image."
    )
    tuned: list[str] = Field(description="The settings that are known to have been tuned.")
    max_upload_bytes: int
    image_extensions: list[str] = Field(description="Of the files that a dataset's images are.")


class Health(BaseModel):
    """The counts are of the replica that answers."""

    status: Literal["ok"] = "ok"
    requests: int = Field(description="Being worked on, or waiting.")
    uploads: int = Field(description="Still arriving.")
    images_encoded: int
    encoder_batches: int


class Refusal(BaseModel):
    detail: str = Field(description="The cause, and what to do about it.")


def upload_description(with_settings: bool = True) -> dict[str, Any]:
    """OpenAPI for the form, which is read by hand so that limits apply before its first byte."""
    image = {"type": "string", "format": "binary", "description": "An image file."}
    settings = RequestSettings.model_json_schema()["properties"] if with_settings else {}
    form = {
        "type": "object",
        "required": ["image"],
        "properties": {"image": image} | settings,
        "additionalProperties": False,
    }
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


def query_description() -> dict[str, Any]:
    settings = RequestSettings.model_json_schema()["properties"].items()
    return {"parameters": [{"name": name, "in": "query", "schema": it} for name, it in settings]}
