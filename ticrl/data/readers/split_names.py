"""Recognize split names and split directories, with the keywords of Hugging Face `datasets`."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ticrl.data.files import to_printable
from ticrl.data.readers.base import ListingEntry, format_names
from ticrl.data.readers.labels import fold_name
from ticrl.errors import InputError

# `datasets.data_files.SPLIT_KEYWORDS`, plus `trainval`. There, `eval` is a test split too.
_KEYWORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# `datasets.data_files.NON_WORDS_CHARS`.
_SEPARATORS = re.compile(r"[-._ 0-9]+")
# Words that do not distinguish a name from its keyword, as in `train_data` or `testset`.
_GENERIC_SUFFIX = re.compile(r"(dataset|data|set|split|images|imgs|files|docs|documents)$")
# Keywords that are also ordinary names of document classes.
_NOUN_KEYWORDS = frozenset({"training", "test", "evaluation", "validation"})
# Subdirectories such as 2023 or 2023-04 divide a class, and are not classes themselves.
_DATE = re.compile(r"(19|20)[0-9]{2}([-._ ]?[0-9]{1,2}){0,2}")

DirectoryPath = tuple[str, ...]
"""The names of a file's parent directories, starting below the dataset's root."""


class SplitName(NamedTuple):
    split: str
    """An element of `SPLIT_NAMES`, or empty if the name does not have exactly one split."""
    qualifier: str
    """The other words: "seg" for `seg_train`, "blood" for `blood_test`, "" for `test_set`."""

    @property
    def is_unqualified(self) -> bool:
        return bool(self.split) and not self.qualifier


def parse_split_name(name: str) -> SplitName:
    """Find a split keyword between the separators of `name`."""
    words = [_GENERIC_SUFFIX.sub("", word) for word in _SEPARATORS.split(fold_name(name))]
    splits = {_KEYWORDS[word] for word in words if word in _KEYWORDS}
    if splits == {"train", "val"}:
        splits = {"train"}
    qualifier = " ".join(word for word in words if word and word not in _KEYWORDS)
    return SplitName(splits.pop() if len(splits) == 1 else "", qualifier)


def get_directory_path(path: str) -> DirectoryPath:
    return tuple(path.split("/")[:-1])


def find_split_depth(root: str, directories: Collection[DirectoryPath]) -> int | None:
    """Return the index at which `directories` have split names, or None if they have none.

    `datasets` takes any directory with a keyword as a split. Here all directories of a level must
    have one, with equal qualifiers, because classes may be named `blood_test` or
    `training_certificate`. Raise `InputError` if a level could be either splits or classes.
    """
    for depth in range(max(map(len, directories), default=0)):
        level = _DirectoryLevel(directories, depth)
        if level.is_uniform:
            if level.has_splits(root):
                return depth
        else:
            level.reject_partial_splits(root)
    return None


class _DirectoryLevel:
    """The names at index `depth` of `directories`."""

    def __init__(self, directories: Collection[DirectoryPath], depth: int) -> None:
        self._depth = depth
        level = {path[: depth + 1] for path in directories if len(path) > depth}
        ancestors = {path[:length] for path in level for length in range(depth + 1)}
        self._has_one_parent = len({path[:depth] for path in level}) == 1
        self._paths = level | {
            path for path in directories if len(path) <= depth and path not in ancestors
        }
        self._descendants: dict[str, set[str]] = defaultdict(set)
        for path in directories:
            if len(path) > depth:
                self._descendants[path[depth]].update(path[depth + 1 :])
        parsed = {name: parse_split_name(name) for name in sorted(self._descendants)}
        self._names = {name: value for name, value in parsed.items() if value.split}
        self._train_names = [name for name in self._names if parsed[name].split == "train"]
        self._could_be_classes = all(map(_could_be_class, self._names))
        self.is_uniform = (
            self._paths == level
            and self._names == parsed
            and len({value.qualifier for value in parsed.values()}) == 1
        )

    def has_splits(self, root: str) -> bool:
        """Return whether a level whose names have keywords and equal qualifiers is of splits."""
        is_qualified = not next(iter(self._names.values())).is_unqualified
        shared = {child for name in self._train_names for child in self._find_shared(name)}
        if is_qualified and not shared:
            return False
        is_flat = not any(self._descendants.values())
        if self._could_be_classes and is_flat and self._has_one_parent:
            return False
        if self._could_be_classes and shared and not _remove_dates(shared):
            raise InputError(
                f"{to_printable(root)} has the directories {format_directories(self._paths)}, "
                "which could be splits or classes. Name splits train, val and test, or pass a "
                "label table."
            )
        # `test1` and `test2` alone are classes, but `val` and `test` alone are splits.
        is_distinct = len(set(self._names.values())) == len(self._names)
        return bool(self._train_names) or (self._depth == 0 and is_distinct)

    def reject_partial_splits(self, root: str) -> None:
        """Raise `InputError` if only some directories of the level are likely to be splits."""
        if not (name := next(filter(self._is_likely_split, self._names), None)):
            return
        qualifier = self._names[name].qualifier
        names = {name for name, parsed in self._names.items() if parsed.qualifier == qualifier}
        splits = {path for path in self._paths if path[self._depth :] and path[-1] in names}
        raise InputError(
            f"{to_printable(root)} has the split directories {format_directories(splits)} and also "
            f"{format_directories(self._paths - splits)}. Name the latter train, val or test, or "
            "move them out of the dataset. If all are classes, pass a label table."
        )

    def _is_likely_split(self, name: str) -> bool:
        parsed, descendants = self._names[name], self._descendants[name]
        if not descendants:
            return False
        is_technical = parsed.split == "train" and not _could_be_class(name)
        has_holdout = any(
            other.split != "train" and other.qualifier == parsed.qualifier
            for other in self._names.values()
        )
        if is_technical and (has_holdout or (self._depth == 0 and parsed.is_unqualified)):
            return True
        if parsed.split == "train" and _remove_dates(self._find_shared(name)):
            return True
        # As in `training/` beside `holdout/`, or `train_augmented/` beside `test_clean/`.
        siblings = self._descendants if parsed.is_unqualified else self._names
        return (
            self._has_one_parent
            and (parsed.is_unqualified or is_technical)
            and any(
                len(_remove_dates(descendants & self._descendants[sibling])) > 1
                for sibling in siblings
                if sibling != name
            )
        )

    def _find_shared(self, name: str) -> set[str]:
        """Return the subdirectories of `name` that a held-out split with its qualifier has too."""
        return {
            child
            for other, parsed in self._names.items()
            if parsed.split != "train" and parsed.qualifier == self._names[name].qualifier
            for child in self._descendants[name] & self._descendants[other]
        }


def _could_be_class(name: str) -> bool:
    """Return True for `training` and `test_report`, and False for `seg_train` and `test_set`."""
    if parse_split_name(name).is_unqualified:
        return fold_name(name) in _NOUN_KEYWORDS
    return _KEYWORDS.keys() & _SEPARATORS.split(fold_name(name)) <= _NOUN_KEYWORDS


def _remove_dates(names: set[str]) -> set[str]:
    return {name for name in names if not _DATE.fullmatch(name)}


def parse_file_name_splits(entries: Sequence[ListingEntry]) -> list[str]:
    """Return the split in each file name, as in `train_001.png`, or only empty strings.

    Every name must have a split and, apart from its label, the same qualifier. There must be
    held-out files, and training files in every class.
    """
    splits, qualifiers, train_labels = [], set(), set()
    for entry in entries:
        parsed = parse_split_name(posixpath.splitext(posixpath.basename(entry.path))[0])
        label_words = parse_split_name(entry.label).qualifier.split()
        qualifiers.add(frozenset(parsed.qualifier.split()).difference(label_words))
        if not parsed.split or len(qualifiers) > 1:
            return [""] * len(entries)
        splits.append(parsed.split)
        if parsed.split == "train":
            train_labels.add(fold_name(entry.label))
    labels = {fold_name(entry.label) for entry in entries}
    return splits if len(set(splits)) > 1 and train_labels == labels else [""] * len(entries)


def describe_split_directories(names: Iterable[str]) -> list[str]:
    """Return a note with the split of each directory name, unless all are canonical."""
    splits = {name: parse_split_name(name).split for name in sorted(set(names))}
    if all(name.lower() == split for name, split in splits.items()):
        return []
    pairs = ", ".join(f"'{to_printable(name)}' is {split}" for name, split in splits.items())
    return [f"Split directories: {pairs}."]


def reject_multiple_configurations(root: str, configurations: Collection[str]) -> None:
    """Raise `InputError` for more than one configuration, since each has its own label set."""
    if len(configurations) > 1:
        names = format_names(to_printable(name or ".") for name in sorted(configurations))
        raise InputError(
            f"{to_printable(root)} contains several datasets or configurations: {names}. Pass a "
            "directory that contains only one of them, or a label table that combines them."
        )


def format_directories(paths: Iterable[DirectoryPath]) -> str:
    return format_names(to_printable("/".join(path)) for path in sorted(paths))
