"""Reads splits and classes from the names of directories."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tailwise.common.errors import DataError
from tailwise.data.dataset import Problem, normalize_name
from tailwise.data.readers.file_tree import FileTree, to_relative_path
from tailwise.data.split_names import (
    infer_path_splits,
    match_split_directories,
    parse_split_name,
    split_words,
)

type Parts = tuple[str, ...]

_STORAGE_WORD = re.compile(
    r".*images?|imgs?|photos?|pictures?|pics|jpe?gs?|pngs?|data|dataset|files|frames|scans|raw|"
    r"media|uploads?|archive|batch|part|shard|chunk|folder|export|unlabell?ed|unknown"
)
_DATE = re.compile(r"(19|20)\d\d[-_.]?\d\d[-_.]?\d\d.*")


@dataclass
class Layout:
    """For each image of a `FileTree`, the split and the class that its directories name."""

    splits: list[str | None]
    labels: list[str | None]
    empty_classes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    error: DataError | None = None  # to be raised unless a label file holds the labels

    @cached_property
    def class_names(self) -> list[str]:
        return list(filter(None, dict.fromkeys(self.labels)))

    @property
    def has_classes(self) -> bool:
        """Whether the directory names could be the classes of a data set."""
        names = self.class_names
        return not self.error and len(names) > 1 and not all(map(is_storage_name, names))


def is_storage_name(name: str) -> bool:
    """Whether a directory name describes storage, such as ``images`` or ``batch_2``."""
    return bool(_DATE.fullmatch(name)) or any(map(_STORAGE_WORD.fullmatch, split_words(name)))


def read_layout(tree: FileTree) -> Layout:
    prefix = tree.prefix
    paths = [to_relative_path(path, prefix) for path in tree.images]
    directories = [path.rpartition("/")[0] for path in paths]
    parts = {name: _split_path(name) for name in dict.fromkeys(directories)}
    children: dict[Parts, dict[str, None]] = defaultdict(dict)
    for directory in parts.values():
        for depth, name in enumerate(directory):
            children[directory[:depth]][name] = None
    layout = Layout([], [])
    root = _skip_wrappers(tree.directory, (), children)
    split_directories = _find_split_directories(tree.directory, root, children, layout)
    class_parents: dict[Parts, str | None] = {
        _skip_wrappers(tree.directory, (*root, name), children): split
        for name, split in split_directories.items()
    } or {root: None}
    training_parent = next(
        (p for p, split in class_parents.items() if split in (None, "train")), None
    )

    def classify(directory: Parts) -> tuple[str | None, str | None]:
        for parent, split in class_parents.items():
            if directory[: len(parent)] == parent:
                label = directory[len(parent)] if len(directory) > len(parent) else None
                is_placeholder = (
                    label is not None
                    and training_parent not in (None, parent)
                    and len(children[parent]) == 1
                    and label not in children[training_parent or ()]
                    and (is_storage_name(label) or parse_split_name(label))
                )
                return split, None if is_placeholder else label
        return None, None

    assignments = {name: classify(directory) for name, directory in parts.items()}
    layout.splits = [assignments[name][0] for name in directories]
    layout.labels = [assignments[name][1] for name in directories]
    # The split directories may be inside the class directories.
    if not split_directories and any(
        len(directory) > len(root) + 1 for directory in parts.values()
    ):
        nested = (path.split("/", len(root) + 1)[-1] for path in paths)
        layout.splits = infer_path_splits(nested)
    if training_parent is not None:
        _find_imageless_directories(tree, training_parent, children[training_parent], layout)
    return layout


def _split_path(path: str) -> Parts:
    return tuple(filter(None, path.split("/")))


def _skip_wrappers(top: Path, directory: Parts, children: dict[Parts, dict[str, None]]) -> Parts:
    """Descend through single directories that are no class, as unpacked archives have them."""
    while len(children[directory]) == 1:
        (name,) = children[directory]
        inner = children[*directory, name]
        parent_name = directory[-1] if directory else top.absolute().name
        is_wrapper = (
            is_storage_name(name)
            or match_split_directories(inner)
            or any(normalize_name(name) == normalize_name(other) for other in (parent_name, *inner))
        )
        if not inner or not is_wrapper or (not directory and parse_split_name(name)):
            break
        directory = (*directory, name)
    return directory


def _find_split_directories(
    top: Path, root: Parts, children: dict[Parts, dict[str, None]], layout: Layout
) -> dict[str, str]:
    names, path = children[root], top.joinpath(*root)
    matched = match_split_directories(names)
    others = [name for name in names if name not in matched]
    # A split holds class directories. A `train` that holds only images is the class of trains.
    if not any(children[*root, name] for name in matched):
        is_split_pair = len(matched) > 1 and len(others) <= 1
        if not is_split_pair and not (matched and all(map(is_storage_name, others))):
            return {}
        if not is_split_pair and len(names) == 1:
            return {}
        layout.error = DataError(
            f"{path} has splits, but no class directories in them and no label file that lists "
            "their images. Sort the images into class directories, or pass a label file as DATA."
        )
        return matched
    first_names: dict[str, str] = {}
    for name, split in matched.items():
        if (first := first_names.setdefault(split, name)) != name:
            layout.error = DataError(
                f"{path / first} and {path / name} name the same split. Merge them, or omit one "
                "with --exclude."
            )
    if others and len(matched) == 1:
        (name,) = matched
        if name.isalpha() or is_storage_name(name):
            layout.error = DataError(
                f"{path} holds both {name}/ and {others[0]}/, so it is unclear whether {name}/ is "
                f"a split or a class. Pass {path / name} as DATA if it is a split, or rename it "
                "if it is a class."
            )
        else:  # a class such as new_train
            return {}
    layout.problems += [
        Problem(str(path / name), "is no split and is left out", "directories left out")
        for name in others
    ]
    return matched


def _find_imageless_directories(
    tree: FileTree, parent: Parts, classes: Collection[str], layout: Layout
) -> None:
    """An empty directory is a class without images; one with other files only is no class."""

    def list_names(paths: Collection[str]) -> list[str]:
        directories = {to_relative_path(path, tree.prefix).rpartition("/")[0] for path in paths}
        names = {
            parts[len(parent)]
            for parts in map(_split_path, directories)
            if len(parts) > len(parent) and parts[: len(parent)] == parent
        }
        return sorted(name for name in names if name not in classes and name != "runs")

    with_files = list_names(tree.other_files)
    layout.empty_classes = [
        name
        for name in list_names(tree.empty_directories)
        if name not in with_files and not parse_split_name(name)
    ]
    layout.problems += [
        Problem(
            str(tree.directory.joinpath(*parent, name)),
            "holds no images and is no class",
            "directories left out",
        )
        for name in with_files
    ]
