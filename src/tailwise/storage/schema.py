"""The keys of ``model.json``, independent of the names of the attributes that hold them.

Renaming an attribute changes only a `Field` here. Adding, removing or reinterpreting a key needs
a new `FORMAT_VERSION` and a migration.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tailwise.common.errors import ConfigError
from tailwise.config.serialization import parse_config_value
from tailwise.data.decoding import describe_preprocessing
from tailwise.storage.metadata import ModelMetadata
from tailwise.storage.migrations import MIGRATIONS

FORMAT_VERSION = 3


class Field(NamedTuple):
    attribute: str
    schema: Mapping[str, Field] | None = None  # of a nested object


SCHEMA = {
    "classes": Field("classes"),
    "counts": Field("counts"),
    "network": Field(
        "network",
        {
            "backbone": Field("backbone"),
            "image_size": Field("image_size"),
            "crop": Field("crop"),
            "letterbox": Field("letterbox"),
            "pretrained": Field("pretrained"),
            "depth": Field("depth"),
            "max_pool": Field("max_pool"),
            "head": Field("head"),
            "head_scale": Field("head_scale"),
            "adapters": Field(
                "adapters",
                {
                    "kind": Field("kind"),
                    "rank": Field("rank"),
                    "target_modules": Field("target_modules"),
                },
            ),
            "widths": Field("widths"),
            "residual": Field("residual"),
            "members": Field("members"),
            "mirror": Field("mirror"),
            "nudge": Field("nudge"),
        },
    ),
    "pixel_format": Field(
        "pixel_format",
        {
            "intensity_range": Field("intensity_range"),
            "intensity_knots": Field("intensity_knots"),
            "min_peak": Field("min_peak"),
            "accepts_eight_bit": Field("accepts_eight_bit"),
            "accepts_unit_floats": Field("accepts_unit_floats"),
            "decoder_version": Field("decoder_version"),
        },
    ),
    "calibration": Field("calibration", {"temperature": Field("temperature"), "tau": Field("tau")}),
    "assumes": Field("assumes"),
    "scores_test_as_given": Field("scores_test_as_given"),
    "recipe": Field("recipe"),
    "run": Field("run"),
    "versions": Field("versions"),
}


def encode_metadata(metadata: ModelMetadata) -> dict[str, Any]:
    """The JSON document of the current format version."""
    return {
        "format_version": FORMAT_VERSION,
        **_encode_object(metadata, SCHEMA),
        # For other programs. It is derived from the keys above, and never read back.
        "preprocessing": describe_preprocessing(metadata.resize_config, metadata.pixel_format),
    }


def decode_metadata(document: dict[str, Any]) -> ModelMetadata:
    """Migrate a JSON document of any version up to `FORMAT_VERSION`, and validate it.

    Raises:
        ValueError: A key is missing, or has an invalid value.
    """
    try:
        for version in range(document["format_version"], FORMAT_VERSION):
            document = MIGRATIONS[version](document)
        return parse_config_value(ModelMetadata, _decode_object(document, SCHEMA), "model")
    except KeyError as error:
        raise ValueError(f"it lacks {error}") from None
    except (TypeError, ConfigError) as error:
        raise ValueError(error) from None


def _encode_object(value: Any, schema: Mapping[str, Field] | None) -> Any:
    if schema is None or value is None:
        return value
    return {
        key: _encode_object(getattr(value, field.attribute), field.schema)
        for key, field in schema.items()
    }


def _decode_object(value: Any, schema: Mapping[str, Field] | None) -> Any:
    if schema is None or value is None:
        return value
    return {
        field.attribute: _decode_object(value[key], field.schema) for key, field in schema.items()
    }
