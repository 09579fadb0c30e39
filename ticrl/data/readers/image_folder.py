"""Readers of image folders, labeled by class directories or by Hugging Face metadata files.

`paths` are the files under `root`, relative to it.
"""

import posixpath
import re

from ticrl.data.files import join_location, to_printable
from ticrl.data.readers.base import Listing, ListingEntry, SourceFile
from ticrl.data.readers.columns import ColumnNames, MissingColumnError
from ticrl.data.readers.label_table import read_metadata_table
from ticrl.data.readers.labels import fold_name
from ticrl.data.readers.split_names import (
    DirectoryPath,
    describe_split_directories,
    find_split_depth,
    format_directories,
    get_directory_path,
    parse_file_name_splits,
    parse_split_name,
    reject_multiple_configurations,
)
from ticrl.data.readers.table_io import TABLE_SUFFIXES
from ticrl.errors import InputError
from ticrl.storage.uri import is_uri

# The formats of `datasets`, plus Excel.
_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "metadata.xlsx")
# A metadata column with such a name probably has the labels, whatever the directories are named.
_LABEL_LIKE_COLUMN = re.compile(r"label|class|categor|kind|target|(?<!mime.)(?<!file.)type|truth")


def read_class_directories(root: str, paths: list[str]) -> Listing:
    """List `LABEL/**`, `SPLIT/LABEL/**` or `LABEL/SPLIT/*`, optionally under `data/`."""
    directories = set(map(get_directory_path, paths))
    split_depth = find_split_depth(root, directories)
    label_depth = _find_label_depth(root, directories, split_depth)
    listing = Listing(root)
    _add_directory_entries(listing, paths, label_depth, split_depth)
    if table := next((path for path in listing.skipped if path.endswith(TABLE_SUFFIXES)), None):
        listing.notes.append(f"To use the labels in '{table}', pass that file as the data.")
    if not listing.entries:
        problem = (
            f"{to_printable(root)} has no class directories. Put the files of each class in one "
            "subdirectory, or pass a table with the columns path and label."
        )
        raise InputError(" ".join([problem, *listing.notes]))
    _assign_path_splits(listing, split_depth)
    return listing


def read_metadata_directories(root: str, paths: list[str], names: ColumnNames) -> Listing | None:
    """List the files in the metadata files among `paths`. Return None if those list no files."""
    listing, metadata_paths, unlabeled_errors = Listing(root), [], []
    for path in paths:
        directory, _, name = path.rpartition("/")
        if name.lower() not in _METADATA_NAMES:
            continue
        try:
            entries = read_metadata_table(join_location(root, path), names, listing.notes)
        except MissingColumnError as error:
            if any(names):
                raise
            # A table without that column is not in the Hugging Face layout.
            if "file_name" not in error.columns:
                unlabeled_errors.append(error)
            continue
        metadata_paths.append(path)
        for entry in entries:
            entry_path = to_printable(_join_relative_path(directory, entry.path))
            if entry.label:
                listing.entries.append(entry._replace(path=entry_path))
            else:
                listing.skipped[entry_path] = "no label"
    for unlabeled_error in unlabeled_errors:
        if _LABEL_LIKE_COLUMN.search(fold_name(" ".join(unlabeled_error.header))):
            raise InputError(f"{unlabeled_error} To label by directory, remove that file.")
    if not metadata_paths:
        return _read_beside_metadata(root, paths, unlabeled_errors[0]) if unlabeled_errors else None
    more = f" and {len(metadata_paths) - 1} more" if len(metadata_paths) > 1 else ""
    listing.notes.append(f"The labels are those of '{to_printable(metadata_paths[0])}'{more}.")
    parents = set(map(get_directory_path, metadata_paths))
    uncovered_paths = _skip_unlisted_files(listing, paths, metadata_paths)
    if uncovered_paths or not all(entry.split for entry in listing.entries):
        depth = _find_metadata_split_depth(listing, uncovered_paths)
        if depth is not None:
            configurations = {"/".join(path[:depth]) for path in parents if len(path) >= depth}
            reject_multiple_configurations(root, configurations)
        if uncovered_paths:
            _add_uncovered_splits(listing, uncovered_paths, parents, depth)
        _assign_path_splits(listing, depth)
    return listing


def _read_beside_metadata(root: str, paths: list[str], error: MissingColumnError) -> Listing:
    """Read the class directories of a dataset whose metadata file has no label column."""
    try:
        listing = read_class_directories(root, paths)
    except InputError as layout_error:
        raise error from layout_error
    if len({entry.label for entry in listing.entries}) < 2:
        raise error
    listing.notes.append(
        "The labels are the directory names, because the metadata has no label column. Select "
        "one with --label-column."
    )
    return listing


def _skip_unlisted_files(
    listing: Listing, paths: list[str], metadata_paths: list[str]
) -> list[str]:
    """Skip the unlisted `paths` below or above a metadata file. Return the other unlisted ones."""
    listed_paths = {*listing.skipped, *(entry.path for entry in listing.entries)}
    listed_paths.update(map(to_printable, metadata_paths))
    parents = set(map(get_directory_path, metadata_paths))
    ancestors = {path[:length] for path in parents for length in range(len(path))}
    # A metadata file can also list files outside its directory.
    ancestors |= {get_directory_path(entry.path) for entry in listing.entries}
    uncovered_paths = []
    for path in paths:
        if to_printable(path) in listed_paths:
            continue
        directory = get_directory_path(path)
        prefixes = (directory[:length] for length in range(len(directory) + 1))
        if directory in ancestors or not parents.isdisjoint(prefixes):
            listing.skipped[to_printable(path)] = "no label: not listed in a metadata file"
        else:
            uncovered_paths.append(path)
    return uncovered_paths


def _find_metadata_split_depth(listing: Listing, uncovered_paths: list[str]) -> int | None:
    # A label's ID stands for the class directory that a split directory would otherwise contain.
    labels = {entry.label for entry in listing.entries}
    ids = {label: f"#{index}" for index, label in enumerate(labels)}
    directories = {(*get_directory_path(entry.path), ids[entry.label]) for entry in listing.entries}
    directories |= {(*get_directory_path(path), "") for path in uncovered_paths}
    return find_split_depth(listing.root, directories)


def _add_uncovered_splits(
    listing: Listing, paths: list[str], parents: set[DirectoryPath], split_depth: int | None
) -> None:
    """Label `paths` by class directory. They must be in splits without a metadata file."""
    directories = set(map(get_directory_path, paths))
    if split_depth is not None:
        splits = {path[: split_depth + 1] for path in directories}
        covered_splits = {path[: split_depth + 1] for path in parents}
        has_one_parent = len({path[:split_depth] for path in splits | covered_splits}) == 1
        if has_one_parent and splits.isdisjoint(covered_splits):
            _add_directory_entries(listing, paths, split_depth + 1, split_depth)
            listing.notes.append(
                f"The labels in {format_directories(splits)} are the directory names."
            )
            return
    raise InputError(
        f"{to_printable(listing.root)} has a metadata file in {format_directories(parents)}, but "
        f"none for {format_directories(directories)}. Add the missing ones, or remove all metadata "
        "files to label by directory."
    )


def _add_directory_entries(
    listing: Listing, paths: list[str], label_depth: int, split_depth: int | None
) -> None:
    labels = {
        directory: to_printable(directory[label_depth])
        for directory in set(map(get_directory_path, paths))
        if len(directory) > max(label_depth, split_depth or 0) and fold_name(directory[label_depth])
    }
    for path in paths:
        if label := labels.get(get_directory_path(path)):
            file = SourceFile(join_location(listing.root, path))
            listing.entries.append(ListingEntry(to_printable(path), file, label))
        else:
            listing.skipped[to_printable(path)] = "no label: not in a class directory"


def _find_label_depth(root: str, directories: set[DirectoryPath], split_depth: int | None) -> int:
    if split_depth is None:
        is_wrapped = {path[0].lower() for path in directories if path} == {"data"}
        return int(is_wrapped and any(len(path) > 1 for path in directories))
    parents = {path[:split_depth] for path in directories if len(path) > split_depth}
    if len(parents) > 1 and all(len(path) <= split_depth + 1 for path in directories):
        return next(index for index in range(split_depth) if len({p[index] for p in parents}) > 1)
    reject_multiple_configurations(root, {"/".join(path) for path in parents})
    return split_depth + 1


def _assign_path_splits(listing: Listing, split_depth: int | None) -> None:
    """Set each entry's split from its directory at `split_depth`, or else from its file name."""
    paths = [entry.path for entry in listing.entries]
    if split_depth is None:
        splits = parse_file_name_splits(listing.entries)
        if any(splits):
            listing.notes.append("The splits are those in the file names.")
    else:
        names = [path.split("/")[split_depth] for path in paths]
        splits_by_name = {name: parse_split_name(name).split for name in set(names)}
        splits = [splits_by_name[name] for name in names]
        listing.notes.extend(describe_split_directories(splits_by_name))
    if any(splits):
        listing.entries[:] = [
            entry._replace(split=entry.split or split)
            for entry, split in zip(listing.entries, splits, strict=True)
        ]


def _join_relative_path(directory: str, path: str) -> str:
    return path if is_uri(path) else posixpath.normpath(posixpath.join(directory, path))
