"""Merge the spellings of a label that differ in case, Unicode form or invisible characters."""

from collections import Counter, defaultdict
from dataclasses import replace
from unicodedata import normalize

import regex

from ticrl.data.readers.base import Listing, normalize_name

_INVISIBLE_CHARACTER = regex.compile(r"(?!\s)[\p{Default_Ignorable_Code_Point}\p{Cc}]")


def fold_name(name: str) -> str:
    """Return a key that ignores case, Unicode form, invisible characters and extra whitespace."""
    folded = normalize("NFKC", normalize("NFKD", _INVISIBLE_CHARACTER.sub("", name)).casefold())
    # The Turkish capital dotted I folds to an i with an extra combining dot.
    return " ".join(folded.replace("i\u0307", "i").split())


def merge_label_spellings(listing: Listing) -> Listing:
    """Return `listing` with one spelling of each label, and with a note for each merge."""
    counts = Counter(entry.label for entry in listing.entries)
    spellings_by_key = defaultdict(list)
    for label in sorted(counts):
        spellings_by_key[fold_name(label)].append(label)

    def get_priority(label: str) -> tuple[bool, int, str]:
        # The last element prefers lowercase.
        return not _INVISIBLE_CHARACTER.search(label), counts[label], normalize_name(label)

    class_names: dict[str, str] = {}
    notes = []
    for spellings in spellings_by_key.values():
        class_name = normalize_name(max(spellings, key=get_priority))
        class_names |= dict.fromkeys(spellings, class_name)
        if len(spellings) > 1:
            merged = ", ".join(map(_quote_label, spellings))
            notes.append(f"Merged the labels {merged} into the class '{class_name}'.")
    entries = [
        entry._replace(label=name) if (name := class_names[entry.label]) != entry.label else entry
        for entry in listing.entries
    ]
    return replace(listing, entries=entries, notes=listing.notes + notes)


def _quote_label(label: str) -> str:
    """Quote `label`, with escape sequences if it could look like another spelling."""
    is_plain = label == normalize("NFKC", label) and not _INVISIBLE_CHARACTER.search(label)
    return repr(label) if is_plain else ascii(label)
