"""Recognises the train, val and test splits in cell values, file names and directory names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

SPLITS = ("train", "val", "test")
# These stand for the test split, or for the validation split if the data has a test split too.
_EVALUATION_WORDS = ("eval", "evaluation", "holdout", "heldout")
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tst", *_EVALUATION_WORDS), "test"),
}
# Words that may accompany a split word without making the name that of a class.
_QUALIFIER = re.compile(
    r"(data)?(sets?)?|split|subset|images?|imgs?|photos?|input|files|dir|folder|partial|full|"
    r"final|public|private|official|internal|external|new|clean|aug|augmented|v"
)
_JOINED_SUFFIX = re.compile(rf"({'|'.join(_SPLIT_BY_WORD)})(set|data|dataset|images)")


def split_words(name: str) -> list[str]:
    """The lowercase words of ``name``, without digits and punctuation.

    >>> split_words("PatientID"), split_words("seg_train2017")
    (['patient', 'id'], ['seg', 'train'])
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def _tokenize(name: str) -> list[str]:
    text = re.sub(r"\b(hold|held) out\b", r"\1out", " ".join(split_words(name)))
    return _JOINED_SUFFIX.sub(r"\1 \2", text).split()


def _get_other_words(name: str) -> tuple[str, ...]:
    return tuple(
        word
        for word in _tokenize(name)
        if word not in _SPLIT_BY_WORD and not _QUALIFIER.fullmatch(word)
    )


def parse_split_name(text: str) -> str | None:
    """The split that all of ``text`` names, or None.

    >>> [parse_split_name(text) for text in ("Valid", "test_set", "test_tube")]
    ['val', 'test', None]
    """
    split = _SPLIT_BY_WORD.get(text.strip().casefold())
    return split or (None if _get_other_words(text) else find_split_name(text))


def find_split_name(name: str) -> str | None:
    """The split that the last split word in ``name`` stands for, or None.

    >>> [find_split_name(name) for name in ("Places_LT_val", "train_val", "train_test_split")]
    ['val', 'train', None]
    """
    splits = [_SPLIT_BY_WORD.get(word) for word in _tokenize(name)]
    while splits and splits[-1] is None:
        splits.pop()
    if len(splits) > 1 and splits[-2] not in (None, splits[-1]):
        return "train" if splits[-2:] == ["train", "val"] else None
    return splits[-1] if splits else None


def resolve_split_names(names: Iterable[str]) -> dict[str, str]:
    """The split of each of the ``names`` of one data set that contains a split word.

    >>> resolve_split_names(["eval", "train"]), resolve_split_names(["eval", "test"])
    ({'eval': 'test', 'train': 'train'}, {'eval': 'val', 'test': 'test'})
    """
    splits = {name: split for name in names if (split := find_split_name(name))}
    tests = [name for name, split in splits.items() if split == "test"]
    secondary = [name for name in tests if set(_tokenize(name)) & {*_EVALUATION_WORDS, "public"}]
    if len(secondary) < len(tests) and "val" not in splits.values():
        splits |= dict.fromkeys(secondary, "val")
    return splits


def match_split_directories(names: Collection[str]) -> dict[str, str]:
    """The split of each of the sibling directory ``names`` that is a split directory.

    Other words in a name must recur in another split's name: ``seg_train`` and ``seg_test`` are
    splits, and ``bullet_train`` and ``test_tube`` are not.
    """
    candidates = resolve_split_names(names)
    splits_by_words = defaultdict(set)
    for name, split in candidates.items():
        splits_by_words[_get_other_words(name)].add(split)
    return {
        name: split
        for name, split in candidates.items()
        if not (words := _get_other_words(name)) or len(splits_by_words[words]) > 1
    }


def infer_path_splits(paths: Iterable[str]) -> list[str | None]:
    """For each "/"-separated relative path, the split of the split directory above it, or None.

    A directory counts only among siblings that include the training split and another split.
    """
    directories = [path.rpartition("/")[0] for path in paths]
    parts_by_directory = {directory: tuple(directory.split("/")) for directory in set(directories)}
    children = defaultdict(set)
    for parts in parts_by_directory.values():
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    split_by_prefix: dict[tuple[str, ...], str] = {}
    for parent, names in children.items():
        matched = match_split_directories(names) if len(names) > 1 else {}
        if {"train"} < set(matched.values()):
            split_by_prefix |= {(*parent, name): split for name, split in matched.items()}

    def find_split(parts: tuple[str, ...]) -> str | None:
        prefixes = (parts[: depth + 1] for depth in range(len(parts)))
        return next(filter(None, map(split_by_prefix.get, prefixes)), None)

    splits = {directory: find_split(parts) for directory, parts in parts_by_directory.items()}
    return [splits[directory] for directory in directories]
