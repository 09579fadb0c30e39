"""Load labeled pages to evaluate a model on. Unlike a `Dataset`, they may have any classes."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ticrl.data.corrections import NO_MATCH, Corrections
from ticrl.data.decoded_listing import build_page_keys, decode_listing
from ticrl.data.files import to_absolute
from ticrl.data.readers.base import Listing, SourceFile, format_names
from ticrl.data.readers.columns import ColumnNames
from ticrl.data.readers.factory import read_listing
from ticrl.data.readers.labels import fold_name
from ticrl.errors import InputError
from ticrl.storage.shards import ShardedArray
from ticrl.storage.uri import redact_uri

SplitSelection = Literal["train", "val", "test", "all"]

_WORD_SEPARATOR = re.compile(r"(?<=\w)[ _-]+(?=\w)")


@dataclass(frozen=True)
class EvaluationPages:
    """At least one decoded page. The fields have the same meaning as those of `Dataset`."""

    table: pd.DataFrame
    """The columns are `path`, `page`, `label` and `digest`."""
    keys: NDArray[np.object_]
    pixels: ShardedArray
    files: dict[str, SourceFile]
    trusted: NDArray[np.bool_]
    skipped: pd.DataFrame
    notes: list[str]


def load_evaluation_pages(
    source: str | os.PathLike[str],
    classes: Sequence[str],
    image_size: int,
    *,
    split: SplitSelection | None = None,
    corrections: str | os.PathLike[str] | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
) -> EvaluationPages:
    """Load `split` of the data at `source`: by default its test split, or else all pages.

    Labels get the spelling of the model's `classes`. Raises `InputError` if none is among them.
    """
    reviewed = None if corrections is None else Corrections.read(corrections)
    location = to_absolute(source)
    listing = read_listing(location, ColumnNames(path_column, label_column))
    decoded = decode_listing(location, _select_split(location, listing, split), image_size, None)
    pages, notes = decoded.pages.assign(trusted=False), decoded.notes
    if reviewed:
        pages = _apply_corrections(pages, reviewed, classes, notes)

    labels = sorted(pages["label"].unique())
    class_names = match_class_names(labels, classes)
    if not class_names:
        raise InputError(
            f"No label of {redact_uri(location)} is a class of the model. The labels are "
            f"{format_names(labels)}, and the classes are {format_names(classes)}."
        )
    if respelled := [label for label, name in class_names.items() if name != label]:
        notes.append(
            f"The labels {format_names(respelled)} are evaluated as the model's classes "
            f"{format_names(class_names[label] for label in respelled)}."
        )
    if absent := [name for name in classes if name not in class_names.values()]:
        notes.append(f"Classes of the model that have no page here: {format_names(absent)}.")
    pages = pages.assign(label=pages["label"].map(class_names).fillna(pages["label"]))
    keys = build_page_keys(pages, image_size)
    return EvaluationPages(
        table=pages[["path", "page", "label", "digest"]],
        keys=np.array(keys, object),
        pixels=decoded.cache.get_column("pixels", keys),
        files=decoded.files,
        trusted=pages["trusted"].to_numpy(np.bool_),
        skipped=decoded.skipped,
        notes=notes,
    )


def match_class_names(labels: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Return the element of `classes` for each of `labels` that matches exactly one of them.

    An equal name is preferred, then one with the same `fold_name`, and then one that differs in
    its word separators too, such as `Tax_Form` for `tax form`.
    """
    labels, matches = list(labels), dict[str, str]()
    key_functions: list[Callable[[str], str]] = [str, fold_name, _fold_separators]
    for get_key in key_functions:
        classes_by_key = defaultdict(list)
        for name in classes:
            classes_by_key[get_key(name)].append(name)
        for label in labels:
            if len(candidates := classes_by_key[get_key(label)]) == 1:
                matches.setdefault(label, candidates[0])
    return matches


def _fold_separators(name: str) -> str:
    return _WORD_SEPARATOR.sub(" ", fold_name(name))


def _apply_corrections(
    pages: pd.DataFrame, corrections: Corrections, classes: Sequence[str], notes: list[str]
) -> pd.DataFrame:
    """Return `pages` relabeled and without the excluded ones. Append a summary to `notes`."""
    positions, is_matched = corrections.match_pages(pages)
    is_reviewed = positions != NO_MATCH
    allowed_labels = {fold_name(name): name for name in (*classes, *pages["label"].unique())}
    labels = pages["label"].copy()
    labels[is_reviewed] = corrections.get_labels(positions[is_reviewed], allowed_labels.values())
    is_kept = labels != ""
    if not is_kept.any():
        raise InputError(f"{redact_uri(corrections.location)} excludes every page.")
    notes.append(
        f"Corrections that apply to these pages: {is_matched.sum():,} of {len(is_matched):,}. They "
        f"relabel {(is_kept & (labels != pages['label'])).sum():,} and exclude "
        f"{(~is_kept).sum():,}."
    )
    return pages.assign(label=labels, trusted=is_reviewed)[is_kept].reset_index(drop=True)


def _select_split(location: str, listing: Listing, split: SplitSelection | None) -> Listing:
    if split not in (None, *get_args(SplitSelection)):
        raise InputError(f"split must be train, val, test or all, got {split!r}.")
    entries = [entry for entry in listing.entries if entry.split == (split or "test")]
    if split == "all" or len(entries) == len(listing.entries) or not (split or entries):
        return listing
    if not entries:
        raise InputError(
            f"{redact_uri(location)} defines no {split} split. Pass --split all for all its pages."
        )
    note = (
        f"Only the data's {split or 'test'} split is evaluated: {len(entries):,} of "
        f"{len(listing.entries):,} entries. --split all selects all of them."
    )
    return replace(listing, entries=entries, notes=[*listing.notes, note])
