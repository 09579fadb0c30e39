"""The reader of Hugging Face exports: Parquet shards with inline images."""

import json
import re
from typing import Any

from ticrl.data.files import join_location
from ticrl.data.readers.base import Listing, ListingEntry, SourceFile, format_names
from ticrl.data.readers.columns import ColumnNames, ColumnSelector
from ticrl.data.readers.label_table import (
    clear_placeholder_labels,
    parse_label_column,
    parse_split_column,
)
from ticrl.data.readers.split_names import parse_split_name, reject_multiple_configurations
from ticrl.data.readers.table_io import (
    find_image_column,
    is_parquet,
    open_parquet,
    read_parquet_columns,
)
from ticrl.errors import InputError
from ticrl.storage.uri import redact_uri

_METADATA_SUFFIXES = (".md", ".json", ".txt", ".yaml", ".py", "LICENSE")
# The extension, and the shard number with its optional hash: -00000-of-00002-9f86d081.parquet.
_SHARD_SUFFIX = re.compile(r"(-\d+-of-\d+.*)?\.\w+$")
# The Hub's Parquet conversion names a truncated split `partial-train`. Spark's shards are `part-0`.
_NON_CONFIGURATION_WORDS = re.compile(r"\b(partial|part|shard)\b")


def is_hub_export(root: str, paths: list[str]) -> bool:
    """Return whether `paths`, relative to `root`, are Parquet shards with inline images."""
    data_paths = [path for path in paths if not path.endswith(_METADATA_SUFFIXES)]
    if not data_paths or not all(map(is_parquet, data_paths)):
        return False
    with open_parquet(join_location(root, data_paths[0])) as file:
        return find_image_column(file.schema_arrow) is not None


def read_hub_export(root: str, paths: list[str], names: ColumnNames) -> Listing:
    """List the inline images of the Parquet shards among `paths`, as `SHARD#ROW_INDEX`."""
    shards = {path: _parse_shard_path(path) for path in paths if is_parquet(path)}
    reject_multiple_configurations(root, {configuration for configuration, _ in shards.values()})
    has_splits = any(split for _, split in shards.values())
    listing, class_names = Listing(root), {}
    for path, (_, split) in shards.items():
        if has_splits and not split:
            raise InputError(
                f"The path {redact_uri(join_location(root, path))} does not contain a split "
                "name (train, val or test), but the paths of other shards do."
            )
        # The split name of a single shard is ignored, so that its rows are split here.
        class_names[path] = _add_shard_entries(
            listing, path, split if len(shards) > 1 else "", names
        )
    reference = max(class_names, key=lambda path: len(class_names[path]))
    for path, shard_names in class_names.items():
        if extra_names := sorted(shard_names - class_names[reference]):
            raise InputError(
                f"{redact_uri(root)} contains several configurations: '{path}' has the classes "
                f"{format_names(extra_names)}, and '{reference}' does not. Pass only one of them."
            )
    return listing


def _parse_shard_path(path: str) -> tuple[str, str]:
    """Return the configuration and split of `en/train-0-of-2.parquet` or `en/train/0.pq`."""
    *directories, stem = _SHARD_SUFFIX.sub("", path).split("/")
    configuration, split = [], ""
    for index, name in enumerate([*directories, stem]):
        parsed = parse_split_name(name.rpartition("=")[2])
        split = parsed.split or split
        if parsed.split:
            configuration += _NON_CONFIGURATION_WORDS.sub("", parsed.qualifier).split()
        # A Hive partition, such as year=2020, is part of one table.
        elif index < len(directories) and "=" not in name:
            configuration.append(name)
    return "/".join(configuration), split


def _add_shard_entries(
    listing: Listing, shard_path: str, shard_split: str, names: ColumnNames
) -> set[str]:
    """Add the rows of one shard to `listing`. Return the class names that its schema declares."""
    location = join_location(listing.root, shard_path)
    selector = ColumnSelector(location, ("label",), ("split", "group"), names)
    with open_parquet(location) as file:
        schema = file.schema_arrow
        if find_image_column(schema) is None:
            raise InputError(f"{redact_uri(location)} has no image column.")
        table = read_parquet_columns(file, selector)
    label_column = schema.names[selector.select_indices(schema.names)["label"]]
    class_names = _read_class_names(schema, label_column)
    labels = clear_placeholder_labels(
        parse_label_column(location, table), is_class_label=bool(class_names)
    )
    rows = zip(labels, parse_split_column(location, table), table["group"], strict=True)
    for row_index, (label, row_split, group) in enumerate(rows):
        path = f"{shard_path}#{row_index}"
        if not label:
            listing.skipped[path] = "no label"
            continue
        source_file, class_name = SourceFile(location, row_index), class_names.get(label, label)
        split = row_split or shard_split
        listing.entries.append(ListingEntry(path, source_file, class_name, split, group=group))
    return set(class_names.values())


def _read_class_names(schema: Any, column: str) -> dict[str, str]:
    """Map each class index, as a string, to its name in the `ClassLabel` feature of `column`."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    names = metadata.get("info", {}).get("features", {}).get(column, {}).get("names", [])
    return {str(index): name for index, name in enumerate(names)}
