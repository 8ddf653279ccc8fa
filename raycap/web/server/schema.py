"""The server's options, and what goes over HTTP. The OpenAPI description comes from these types."""

import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, create_model

from raycap.config import Count, DecodeConfig, Dial, Positive, Prompt, Section

TOKEN_VARIABLE = "RAYCAP_TOKEN"
_LEAST_UPLOADS = 64
# Narrower than the ranges of DecodeConfig, to bound what one request can cost.
_REQUEST_LIMITS = {
    "skeleton_gamma": Field(ge=-10, le=10),
    "attribute_gamma": Field(ge=-10, le=10),
    "skeleton_beam": Field(ge=1, le=10),
    "attribute_beam": Field(ge=1, le=5),
    "skeleton_words": Field(ge=1, le=40),
    "attribute_words": Field(ge=0, le=8),
    "sentences": Field(ge=1, le=10),
    "candidates": Field(ge=1, le=10),
    "prompt": Field(max_length=1000),
    "max_tokens": Field(ge=1, le=256),
}


def host_name(address: str) -> str:
    """The host of a URL, or of a name with or without a port. Empty if there is none."""
    try:
        return urlsplit(address if "://" in address else f"//{address}").hostname or ""
    except ValueError:
        return ""


def _named_host(address: str) -> str:
    if not (name := host_name(address)):
        raise ValueError(f"{address!r} names no host. Write it like captions.example.com.")
    return name


def _token(text: str | None) -> str | None:
    text = (text or "").strip()  # One that comes from a file may end in a line break.
    if not re.fullmatch(r"[!-~]*", text):
        raise ValueError("it must fit an HTTP header: ASCII letters, digits and signs, no spaces.")
    return text or None


class ServerOptions(Section):
    """The flags of `raycap serve`, and the `args` of a Serve config."""

    model: Annotated[str, Field(min_length=1)]
    batch_size: Count = 16
    max_requests: Count = 64  # The most that one replica works on or keeps waiting.
    max_upload_mb: Positive = 20.0
    max_seconds: Positive | None = None  # For one costly search. None: by the kind of model.
    prompt: Prompt | None = None  # For requests that give none.
    token: Annotated[str | None, AfterValidator(_token)] = Field(
        default_factory=lambda: os.environ.get(TOKEN_VARIABLE), validate_default=True, repr=False
    )
    # Names under which a proxy offers a server that is on loopback.
    allow_host: tuple[Annotated[str, AfterValidator(_named_host)], ...] = ()

    @property
    def max_uploads(self) -> int:
        """The most uploads in progress. They cost the model nothing, so they are counted apart."""
        return max(self.max_requests, _LEAST_UPLOADS)

    @property
    def max_upload_bytes(self) -> int:
        return round(self.max_upload_mb * 1e6)


class RequestSettings(Section):
    """What a request may ask for. `AllRequestSettings` adds each field of DecodeConfig."""

    n_best: int | None = Field(None, ge=1, le=10, description="Also list this many, with scores.")
    attention: bool = Field(False, description="Also say where the model looked for each word.")
    embedded: bool = Field(False, description="Also give the captions that the file holds.")

    def decoding(self) -> dict[str, Any]:
        """The decoding settings. None keeps the tuned value."""
        return {name: value for name, value in self if name in DecodeConfig.model_fields}


def _optional_setting(name: str) -> Any:
    field = DecodeConfig.model_fields[name]
    limits = [_REQUEST_LIMITS[name]] if name in _REQUEST_LIMITS else field.metadata
    checked: Any = Annotated[field.annotation, Field(), *limits]
    return checked | None, Field(None, description=field.description)


AllRequestSettings = create_model(
    "AllRequestSettings",
    __base__=RequestSettings,
    **{name: _optional_setting(name) for name in DecodeConfig.model_fields},
)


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


class Embedded(BaseModel):
    text: str
    is_models: bool = Field(description="Whether the file says that a model wrote it.")


class Captioned(_Caption):
    key: str = Field(description="For GET /caption/{key}, which does not encode the image again.")
    stamp: str = Field(
        description="In a table's column `stamp`, it marks the caption as a model's."
    )
    attention: Attention | None = Field(description="Null unless asked for, and the model has it.")
    n_best: list[Scored] | None = Field(description="Null unless asked for.")
    embedded: list[Embedded] | None = Field(
        None, description="From the file's XMP, IPTC or EXIF data. Null unless a POST asks for it."
    )


class About(BaseModel):
    family: str
    decoder: Literal["skeleton", "flat"]
    level: Literal["sentence", "paragraph"]
    attention: bool
    settings: dict[str, int | float] = Field(description="The settings that this model reads.")
    constraints: list[str] = Field(description="The constraints that this model can hold to.")
    dials: dict[str, Dial] = Field(description="The settings that lengthen captions as they rise.")
    dials_measured: bool = Field(
        description="Whether the dials' ranges were measured on validation images. If not, "
        "GET /dials/{key} measures them on one image."
    )
    tuned: list[str] = Field(description="The settings that are known to have been tuned.")
    max_upload_bytes: int
    max_seconds: float = Field(description="The limit of a search that is constrained or widened.")
    image_extensions: list[str] = Field(description="The file extensions that count as images.")


class Health(BaseModel):
    """The counts are of the replica that answers."""

    status: Literal["ok"] = "ok"
    requests: int = Field(description="Requests being worked on, or waiting.")
    uploads: int = Field(description="Uploads that are still arriving.")
    images_encoded: int
    encoder_batches: int


class Refusal(BaseModel):
    detail: str = Field(description="The cause, and what to do about it.")
    field: str | None = Field(description="The field at fault, with which `detail` then begins.")


def upload_description(with_settings: bool = True) -> dict[str, Any]:
    """OpenAPI for the form, which is read by hand so that limits apply before its first byte."""
    image = {"type": "string", "format": "binary", "description": "An image file."}
    settings = AllRequestSettings.model_json_schema()["properties"] if with_settings else {}
    form = {
        "type": "object",
        "required": ["image"],
        "properties": {"image": image} | settings,
        "additionalProperties": False,
    }
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


def query_description() -> dict[str, Any]:
    settings = AllRequestSettings.model_json_schema()["properties"].items()
    return {"parameters": [{"name": name, "in": "query", "schema": it} for name, it in settings]}
