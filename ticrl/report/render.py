"""Build the sections and thumbnails of a report, and render them to HTML."""

import re
from base64 import b64encode
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray

from ticrl.errors import InputError
from ticrl.report import data_sections, evaluation_sections, experiment_sections, training_sections
from ticrl.report.artifact_reader import ArtifactReader
from ticrl.report.blocks import PageId, format_count
from ticrl.storage import artifacts
from ticrl.storage.directory import Directory

# Each returns None if its artifacts are missing. The first summary becomes the report's headline.
_SECTION_BUILDERS = (
    training_sections.build_training_section,
    evaluation_sections.build_evaluation_section,
    training_sections.build_cascade_section,
    experiment_sections.build_comparison_section,
    experiment_sections.build_sweep_section,
    data_sections.build_label_issues_section,
    evaluation_sections.build_classes_section,
    evaluation_sections.build_confidence_section,
    evaluation_sections.build_mistakes_section,
    training_sections.build_unused_pages_section,
    data_sections.build_difficulty_section,
    training_sections.build_agent_section,
    data_sections.build_dataset_section,
    data_sections.build_settings_section,
)
# Cached pages are square. This (width, height) restores the aspect ratio of a portrait page.
_THUMBNAIL_SIZE = (120, 156)
_JPEG_QUALITY = 60
# The template records the `thumbnails` option in this tag. User data is escaped, so cannot match.
_THUMBNAILS_TAG = re.compile(rb'<meta name="ticrl-thumbnails" content="(true|false)">')


@dataclass(frozen=True)
class _Thumbnails:
    data_uris: Mapping[PageId, str] = field(default_factory=dict)
    warning: str = ""
    """The reason why some or all thumbnails are missing."""


def write_report(directory: Directory, *, thumbnails: bool | None = None) -> None:
    """Write `report.html`, readable only by its owner, from the artifacts in `directory`.

    `thumbnails=None` keeps the option of the existing report. A first report has thumbnails.
    Only local files are read, so the caller must first sync a remote directory.
    """
    if not directory.local.is_dir():
        raise InputError(f"Run directory {directory} does not exist.")
    reader = ArtifactReader(directory)
    sections = [section for build in _SECTION_BUILDERS if (section := build(reader))]
    if not sections:
        raise InputError(f"{directory} contains no results. Pass the --out directory of a command.")
    if thumbnails is None:
        thumbnails = read_thumbnails_option(directory)
    page_ids = {page_id for section in sections for page_id in section.iter_page_ids()}
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("report.html.jinja").render(
        run_name=directory.local.resolve().name,
        summaries=[section.summary for section in sections if section.summary],
        sections=sections,
        thumbnails_enabled=thumbnails,
        thumbnails=_load_thumbnails(page_ids, reader) if thumbnails and page_ids else _Thumbnails(),
    )
    directory.write_text(artifacts.REPORT, html, owner_only=True)


def read_thumbnails_option(directory: Directory) -> bool:
    """Return the `thumbnails` option of the existing report, or True if there is none."""
    if not directory.has_file(artifacts.REPORT):
        return True
    html = (directory.local / artifacts.REPORT).read_bytes()
    if match := _THUMBNAILS_TAG.search(html):
        return match[1] == b"true"
    # A report from before the tag existed has, for its figures, images or a warning about them.
    has_thumbnails = b'src="data:image/jpeg' in html or b'<p class="note">' in html
    return has_thumbnails or b"<figure title=" not in html


def _load_thumbnails(page_ids: Collection[PageId], reader: ArtifactReader) -> _Thumbnails:
    """Create thumbnails from the page cache. The source documents are never opened."""
    table = reader.read_table(artifacts.KEYS)
    if table is None:
        return _Thumbnails(warning=f"There are no thumbnails, because {artifacts.KEYS} is missing.")
    table = table[table["path"].isin({page_id.path for page_id in page_ids})].dropna(subset="key")
    cache_keys = dict(zip(map(PageId, table["path"], table["page"]), table["key"], strict=True))
    cache_keys = {page_id: key for page_id, key in cache_keys.items() if page_id in page_ids}
    try:
        images = _read_cached_images(list(set(cache_keys.values())))
    except OSError:
        return _Thumbnails(warning="There are no thumbnails, because the cache cannot be read.")
    data_uris = {
        page_id: _encode_thumbnail(images[key])
        for page_id, key in cache_keys.items()
        if key in images
    }
    if missing_count := len(page_ids) - len(data_uris):
        warning = (
            f"The cache is missing {missing_count:,} of the {format_count(len(page_ids), 'page')} "
            "shown here. Run “ticrl score” on the data, then “ticrl report” again."
        )
        return _Thumbnails(data_uris, warning)
    return _Thumbnails(data_uris)


def _read_cached_images(keys: list[str]) -> dict[str, NDArray[np.uint8]]:
    """Return the image of each of `keys` that is in the page cache."""
    # Imported on demand, because a report without thumbnails does not need the image libraries.
    from ticrl.data.page_cache import PageCache
    from ticrl.data.transforms import DEFAULT_IMAGE_SIZE

    cache = PageCache(DEFAULT_IMAGE_SIZE)
    if not (cached_keys := cache.filter_cached(keys)):
        return {}
    return dict(zip(cached_keys, cache.get_column("pixels", cached_keys)[:], strict=True))


def _encode_thumbnail(image: NDArray[np.uint8]) -> str:
    import cv2

    thumbnail = cv2.resize(image, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", thumbnail, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return f"data:image/jpeg;base64,{b64encode(jpeg.tobytes()).decode()}"
