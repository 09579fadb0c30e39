"""Detect the layout of a dataset, and call its reader."""

import re

from ticrl.data.files import get_path_type, list_relative_paths, split_location, to_printable
from ticrl.data.readers.base import Listing, format_names
from ticrl.data.readers.columns import ColumnNames
from ticrl.data.readers.hub_export import is_hub_export, read_hub_export
from ticrl.data.readers.image_folder import read_class_directories, read_metadata_directories
from ticrl.data.readers.label_table import read_label_table
from ticrl.data.readers.labels import merge_label_spellings
from ticrl.data.readers.split_lists import has_split_lists, read_split_lists
from ticrl.errors import InputError

_ARCHIVE_NAME = re.compile(
    r".*\.(zip|tar|tgz|tbz2?|txz|gz|bz2|xz|zst|7z|rar)(\.\d+)?", re.IGNORECASE
)


def read_listing(location: str, names: ColumnNames) -> Listing:
    """List the files and labels of the directory or table at `location`."""
    is_file = get_path_type(location) == "file"
    return merge_label_spellings((_read_file if is_file else _read_directory)(location, names))


def _read_file(location: str, names: ColumnNames) -> Listing:
    directory, name = split_location(location)
    if _ARCHIVE_NAME.fullmatch(name):
        raise InputError(
            f"{to_printable(location)} is an archive. Extract it, and pass the extracted directory "
            "or table."
        )
    if is_hub_export(directory, [name]):
        return read_hub_export(directory, [name], names)
    return read_label_table(location, names)


def _read_directory(root: str, names: ColumnNames) -> Listing:
    paths = list_relative_paths(root)
    if not paths:
        raise InputError(f"There are no files in {to_printable(root)}.")
    if is_hub_export(root, paths):
        return read_hub_export(root, paths, names)
    if listing := read_metadata_directories(root, paths, names):
        return listing
    archives = {path for path in paths if _ARCHIVE_NAME.fullmatch(path)}
    if archives and all(path in archives or "/" not in path for path in paths):
        raise InputError(
            f"{to_printable(root)} has no pages in class directories. Extract the archives "
            f"{format_names(map(to_printable, sorted(archives)))} first."
        )
    if any(names):
        raise InputError(
            f"--path-column and --label-column need a table, but {to_printable(root)} is a "
            "directory without a metadata file. Pass the table as the data."
        )
    return (read_split_lists if has_split_lists(paths) else read_class_directories)(root, paths)
