"""Render `review.html`, in which a person confirms, replaces or excludes labels."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from ticrl.data.corrections import CORRECTION_COLUMNS, Corrections
from ticrl.data.readers.base import ALL_PAGES
from ticrl.storage.tables import format_table


def render_review(
    pages: pd.DataFrame,
    classes: Sequence[str],
    images: Sequence[str] | None,
    corrections: Corrections | None,
) -> str:
    """Return the HTML that lists `pages` in their order, with the data URIs `images`.

    `pages` has the columns `path`, `page`, `digest`, `split`, `label` (empty for an unlabeled
    page), `suggested_label` and `probability`. The saved file begins with `corrections`.
    """
    earlier_rows = corrections.table if corrections else pd.DataFrame(columns=CORRECTION_COLUMNS)
    page_numbers = earlier_rows["page"].astype("Int64")
    # The script only joins cells, so that CSV quoting and formula escaping have one implementation.
    content = {
        "classes": [{"name": name, "cell": _format_cell(name)} for name in classes],
        "pages": pages.assign(path_cell=pages["path"].map(_format_cell)).to_dict("records"),
        "earlier_csv": format_table(
            earlier_rows.assign(page=page_numbers.mask(page_numbers == ALL_PAGES))
        ),
        "earlier_count": len(earlier_rows),
    }
    # The ID selects the progress in the browser, so a repeated audit keeps it.
    page_ids = sorted(zip(pages["digest"], pages["page"], strict=True))
    identity = json.dumps([list(classes), content["earlier_csv"], page_ids])
    script = (files(__package__) / "templates" / "review.js").read_text(encoding="utf-8")
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("review.html.jinja").render(
        content=content
        | {"images": images, "id": hashlib.sha256(identity.encode()).hexdigest()[:16]},
        script=script,
        script_hash=b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _format_cell(value: str) -> str:
    return format_table(pd.DataFrame({"cell": [value]}), header=False).removesuffix("\n")
