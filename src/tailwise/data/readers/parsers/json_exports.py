"""Converts the JSON exports of labelling tools to one record for each image.

A converter returns None for a document in another format. A record's label may be a list.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

type Record = dict[str, Any]


def _has_keys(document: Any, *keys: str) -> bool:
    return isinstance(document, dict) and all(key in document for key in keys)


def _select_scalars(record: Record) -> Record:
    return {key: value for key, value in record.items() if not isinstance(value, dict | list)}


def _convert_coco(document: Any) -> list[Record] | None:
    """COCO and its derivatives, such as iNaturalist and COCO Camera Traps."""
    images = document["images"] if _has_keys(document, "images") else None
    if not (isinstance(images, list) and images and _has_keys(images[0], "id", "file_name")):
        return None
    names = {
        str(item["id"]): item.get("name", item["id"]) for item in document.get("categories", ())
    }
    labels = defaultdict(list)
    for annotation in document.get("annotations") or ():
        if (category := annotation.get("category_id")) is not None:
            labels[str(annotation["image_id"])].append(names[str(category)] if names else category)
    records = []
    for image in images:
        record = _select_scalars(image)
        image_id = str(record.pop("id"))
        record.pop("path", None)  # some tools add the path on the annotator's machine
        records.append(record | {"label": labels[image_id]} if labels else record)
    return records


def _convert_label_studio(document: Any) -> list[Record] | None:
    first = document[0] if isinstance(document, list) and document else None
    if not (_has_keys(first, "data", "annotations") or _has_keys(first, "data", "completions")):
        return None
    controls_by_task = []
    for task in document:
        controls: dict[str, list[Any]] = defaultdict(list)
        for annotation in task.get("annotations") or task.get("completions") or ():
            for result in () if annotation.get("was_cancelled") else annotation["result"]:
                for key, values in result.get("value", {}).items():
                    if key == "taxonomy":
                        controls[result.get("from_name", key)] += [path[-1] for path in values]
                    elif key == "choices" or key.endswith("labels"):
                        controls[result.get("from_name", key)] += values
        controls_by_task.append(controls)
    has_one_control = len({name for controls in controls_by_task for name in controls}) == 1
    return [
        _select_scalars(task["data"])
        | ({"label": next(iter(controls.values()), None)} if has_one_control else controls)
        for task, controls in zip(document, controls_by_task, strict=True)
    ]


def _convert_fiftyone_labels(document: Any) -> list[Record] | None:
    if not (_has_keys(document, "labels") and isinstance(document["labels"], dict)):
        return None
    classes = document.get("classes")

    def get_label(target: Any) -> Any:
        if isinstance(target, list):
            return list(map(get_label, target))
        label = target["label"] if isinstance(target, dict) else target
        return classes[label] if classes and isinstance(label, int) else label

    return [{"id": key, "label": get_label(target)} for key, target in document["labels"].items()]


def _convert_fiftyone_samples(document: Any) -> list[Record] | None:
    samples = document["samples"] if _has_keys(document, "samples") else None
    if not (isinstance(samples, list) and samples and _has_keys(samples[0], "filepath")):
        return None
    records = []
    for sample in samples:
        record = {key: value for key, value in _select_scalars(sample).items() if key[:1] != "_"}
        for key, value in sample.items():
            if isinstance(value, dict) and value.keys() & {
                "label",
                "classifications",
                "detections",
            }:
                record[key] = (
                    value.get("label") or value.get("classifications") or value.get("detections")
                )
        records.append(record | {"sample tags": sample.get("tags")})
    return records


def _convert_via(document: Any) -> list[Record] | None:
    """The annotations or the project file of the VGG Image Annotator, version 2."""
    entries = document.get("_via_img_metadata", document) if isinstance(document, dict) else {}
    if not _has_keys(next(iter(entries.values()), None), "filename", "file_attributes"):
        return None
    records = []
    for entry in entries.values():
        record = defaultdict(list)
        regions = entry.get("regions") or []
        for region in regions.values() if isinstance(regions, dict) else regions:
            for name, value in region["region_attributes"].items():
                record[name].append(value)
        records.append({"filename": entry["filename"], **record, **entry["file_attributes"]})
    return records


def _convert_datumaro(document: Any) -> list[Record] | None:
    if not (
        _has_keys(document, "items", "categories") and _has_keys(document["categories"], "label")
    ):
        return None
    names = [label["name"] for label in document["categories"]["label"]["labels"]]
    return [
        {
            "id": item["id"],
            "label": [names[entry["label_id"]] for entry in item.get("annotations", ())],
        }
        for item in document["items"]
    ]


CONVERTERS: tuple[Callable[[Any], list[Record] | None], ...] = (
    _convert_coco,
    _convert_label_studio,
    _convert_fiftyone_labels,
    _convert_fiftyone_samples,
    _convert_via,
    _convert_datumaro,
)
