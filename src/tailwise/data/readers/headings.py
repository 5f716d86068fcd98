"""The column headings that the readers recognise, normalised and in order of preference."""

import re

from tailwise.data.split_names import split_words


def _parse(text: str) -> tuple[str, ...]:
    return tuple(text.split())


PATH_HEADINGS = _parse(
    "path filepath imagepath file filename image img imgpath imagefile imagefilename imagename "
    "imgname fname relativepath photo picture pixelvalues imageid imgid fileid photoid isicid "
    "idcode imageindex imageurl url sourceref id uuid name"
)
# The first of these that a table has is its label column.
LABEL_HEADINGS = _parse("label finelabel labels class classname category groundtruth")
# One of these is the label column if it is the only one, or if they all agree.
SECONDARY_LABEL_HEADINGS = _parse(
    "labelname categoryname classlabel classes categories target dx diagnosis species breed "
    "scientificname commonname disease defect defecttype grade level choice annotation "
    "annotations tag tags displayname gt truelabel classid classidx classindex categoryid "
    "labelid labelidx labelindex speciesid"
)
SPLIT_HEADINGS = _parse("split subset set dataset partition usage phase mluse")
# Unlike "phase" or "dataset", these normalised headings and file names can only mean a split.
_SPLIT_WORD = "train(ing)?|val(id|idation)?|test(ing)?|eval"
_SPLIT_TITLE = re.compile(
    rf"(list|data|dataset|official|ml)?(({_SPLIT_WORD})(or)?)*(split|partition)s?(id|name|type)?\d*"
    rf"|(is)?train(ing)?((or)?(val(id|idation)?|test(ing)?))+(set|flag)?|mluse"
)
# A table with one of these has a row for each object in an image.
BOX_HEADINGS = _parse("xmin bbox regionid")
TOTAL_ROW_NAMES = ("total", "totals", "sum", "grand total")
# Properties of a file or of its annotation process, which are never the label unless requested.
_METADATA_WORDS = frozenset(
    _parse(
        "width height size bytes filesize channels format mode dpi resolution md sha hash checksum "
        "url link source license licence copyright author photographer owner credit attribution "
        "date time datetime timestamp year created updated modified camera iso exposure latitude "
        "longitude lat lon caption text prompt description title note notes comment comments "
        "annotator reviewer confidence score probability age sex gender fold kfold index unnamed "
        "folder directory dir xmin xmax ymin ymax bbox"
    )
)
_MASK_WORD = re.compile(
    r"masks?|seg|segmentations?|segmaps?|trimaps?|gt|groundtruth|truth|annotations?|labels?"
)


def normalize_heading(heading: str) -> str:
    """``heading`` in lower case, with its letters and digits only."""
    return re.sub(r"[\W_]+", "", heading).casefold()


def is_metadata_heading(heading: str) -> bool:
    words = split_words(heading)
    return (
        not normalize_heading(heading)
        or normalize_heading(heading) in (*PATH_HEADINGS, "annotationid", "imageid")
        or not _METADATA_WORDS.isdisjoint(words)
    )


def is_split_title(name: str) -> bool:
    """Whether a heading or a file's stem, such as ``train_test``, states that it assigns splits."""
    return _SPLIT_TITLE.fullmatch(normalize_heading(name)) is not None


def has_mask_word(name: str) -> bool:
    """Whether a heading, directory name or file name refers to segmentation masks."""
    return any(_MASK_WORD.fullmatch(word) for word in split_words(name))
