"""Synthetic document scans, for the demo and the tests."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ticrl.errors import InputError
from ticrl.random_streams import create_rng

_WIDTH, _HEIGHT = 256, 336


def generate_pages(
    output_directory: Path,
    *,
    page_count: int = 600,
    num_classes: int = 6,
    label_noise: float = 0.1,
    seed: int = 0,
) -> Path:
    """Write `output_directory/LABEL/INDEX-TRUE_CLASS.jpg`, and return `output_directory`.

    The fraction `label_noise` of the pages is written to the directory of another class.
    """
    if not 2 <= num_classes <= len(_RENDERERS):
        raise InputError(f"num_classes must be from 2 to {len(_RENDERERS)}, not {num_classes}.")
    classes = list(_RENDERERS)[:num_classes]
    rng = create_rng("synthetic_labels", seed)
    true_labels = np.arange(page_count) % num_classes
    # `inject_label_noise` samples differently, and would change the pages of every seed.
    noisy_indices = rng.choice(page_count, round(page_count * label_noise), replace=False)
    offsets = rng.integers(1, num_classes, len(noisy_indices))
    labels = true_labels.copy()
    labels[noisy_indices] = (true_labels[noisy_indices] + offsets) % num_classes
    for index, (true_label, label) in enumerate(zip(true_labels, labels, strict=True)):
        page_rng = create_rng("synthetic_page", seed, index)
        scan = _simulate_scan(render_page(classes[true_label], page_rng), page_rng)
        _, jpeg = cv2.imencode(".jpg", scan, [cv2.IMWRITE_JPEG_QUALITY, 80])
        class_directory = output_directory / classes[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index:05}-{classes[true_label]}.jpg").write_bytes(jpeg.tobytes())
    return output_directory


def render_page(class_name: str, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Render a random page of the class `class_name`, without scanning artifacts."""
    canvas = _Canvas(rng)
    _RENDERERS[class_name](canvas)
    return canvas.pixels


def _simulate_scan(page: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Apply skew, blur, contrast loss and noise. The severity is low for most pages."""
    height, width = page.shape
    severity = rng.beta(1.2, 2.5)
    warp = cv2.getRotationMatrix2D(
        (width / 2, height / 2), rng.normal(0, 0.5 + 5 * severity), rng.uniform(0.85, 1.08)
    )
    warp[:, 2] = warp[:, 2] + rng.normal(0, 4 + 16 * severity, 2)
    warped = cv2.warpAffine(page, warp, (width, height), borderValue=(255,))
    blurred = cv2.GaussianBlur(warped, (0, 0), 0.3 + 1.3 * severity).astype(np.float32)
    white_level, black_level = 255 - 70 * severity * rng.random(), 120 * severity * rng.random()
    noise = rng.standard_normal((height, width), dtype=np.float32) * (1 + 22 * severity)
    scan = black_level + blurred * ((white_level - black_level) / 255) + noise
    speckle_count = int(400 * severity**2)
    scan[rng.integers(0, height, speckle_count), rng.integers(0, width, speckle_count)] = 0
    if rng.random() < severity:
        scan[:, : rng.integers(3, 20)] *= 0.3
    return np.asarray(scan.clip(0, 255), dtype=np.uint8)


class _Canvas:
    """A white page with a vertical cursor `y`. Text is drawn as random pixels."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.pixels = np.full((_HEIGHT, _WIDTH), 255, np.uint8)
        self.left, self.right = self.sample_int(14, 40), _WIDTH - self.sample_int(14, 40)
        self.y, self.line_height = self.sample_int(14, 45), self.sample_int(7, 11)

    def sample_int(self, low: int, high: int) -> int:
        """Sample uniformly from `low` to `high`, inclusive."""
        return int(self.rng.integers(low, high + 1))

    def draw_text(self, left: int, right: int, font_size: int = 3) -> None:
        line = self.pixels[self.y : self.y + font_size, left:right]
        glyphs = self.rng.integers(0, 170, line.shape, dtype=np.uint8)
        glyphs[:, np.repeat(self.rng.random(_WIDTH) < 0.22, font_size)[: line.shape[1]]] = 255
        np.minimum(line, glyphs, out=line)

    def draw_lines(self, count: int, left: int, right: int, max_right_indent: int = 20) -> None:
        for _ in range(count):
            self.draw_text(left, right - self.sample_int(0, max_right_indent))
            self.y += self.line_height
        self.y += self.sample_int(4, 12)

    def draw_paragraphs(self, count: int) -> None:
        for _ in range(count):
            self.draw_lines(self.sample_int(2, 6), self.left, self.right)

    def draw_heading(self) -> None:
        width = self.sample_int(50, 130)
        left = (self.left, (_WIDTH - width) // 2, self.right - width)[self.sample_int(0, 2)]
        self.draw_text(left, left + width, self.sample_int(5, 9))
        self.y += self.sample_int(16, 28)

    def draw_box(self, left: int, right: int, height: int) -> None:
        cv2.rectangle(self.pixels, (left, self.y), (right, self.y + height), (40,))

    def draw_handwriting(self, left: int, right: int) -> None:
        x_values = np.arange(left, right, 3)
        points = np.stack([x_values, np.full(len(x_values), self.y)], axis=1)
        jittered = (points + self.rng.normal(0, 3, points.shape)).astype(np.int32)
        cv2.polylines(self.pixels, [jittered], False, (50,), 1, cv2.LINE_AA)
        self.y += self.sample_int(14, 24)

    def draw_image(self, left: int, right: int, height: int) -> None:
        region = self.pixels[self.y : self.y + height, left:right]
        patches = self.rng.integers(0, 230, (6, 6), dtype=np.uint8)
        region[:] = cv2.resize(patches, (right - left, height))[: len(region)]
        self.y += height + self.sample_int(6, 14)


def _render_letter(canvas: _Canvas) -> None:
    if canvas.sample_int(0, 2):
        canvas.draw_heading()
    canvas.draw_lines(1, canvas.right - 60, canvas.right)
    canvas.draw_lines(canvas.sample_int(2, 4), canvas.left, canvas.left + 80, 35)
    canvas.draw_paragraphs(canvas.sample_int(1, 3))
    left = canvas.sample_int(canvas.left, 150)
    canvas.draw_handwriting(left, left + canvas.sample_int(35, 70))


def _render_invoice(canvas: _Canvas) -> None:
    canvas.draw_heading()
    canvas.draw_lines(canvas.sample_int(2, 4), canvas.left, canvas.left + 80, 35)
    row_count = canvas.sample_int(3, 12)
    for left in (canvas.left, canvas.right - canvas.sample_int(60, 80), canvas.right - 34):
        canvas.draw_box(left, canvas.right, (row_count + 1) * canvas.line_height)
    for _ in range(row_count):
        canvas.y += canvas.line_height
        canvas.draw_text(canvas.left + 4, canvas.left + canvas.sample_int(30, 95))
        canvas.draw_text(canvas.right - canvas.sample_int(14, 30), canvas.right - 3)
    canvas.y += 20
    canvas.draw_lines(canvas.sample_int(1, 3), canvas.right - 70, canvas.right, 5)


def _render_form(canvas: _Canvas) -> None:
    canvas.draw_heading()
    for _ in range(canvas.sample_int(5, 12)):
        middle = canvas.left + canvas.sample_int(25, 90)
        canvas.draw_text(canvas.left, middle)
        canvas.draw_box(
            middle + 5, canvas.right - canvas.sample_int(0, 50), canvas.sample_int(0, 1) * 10
        )
        canvas.y += canvas.sample_int(14, 26)
    canvas.draw_paragraphs(canvas.sample_int(0, 1))


def _render_memo(canvas: _Canvas) -> None:
    canvas.draw_heading()
    for _ in range(canvas.sample_int(3, 4)):
        canvas.draw_text(canvas.left, canvas.left + 20)
        canvas.draw_text(canvas.left + 34, canvas.left + canvas.sample_int(70, 150))
        canvas.y += canvas.line_height + 4
    if canvas.sample_int(0, 3):
        canvas.draw_box(canvas.left, canvas.right, 1)
    canvas.y += 12
    canvas.draw_paragraphs(canvas.sample_int(1, 4))


def _render_article(canvas: _Canvas) -> None:
    canvas.draw_heading()
    top = canvas.y
    edges = np.linspace(canvas.left, canvas.right + 8, canvas.sample_int(3, 4)).astype(int).tolist()
    for left, right in pairwise(edges):
        canvas.y, bottom = top, canvas.sample_int(180, 270)
        if not canvas.sample_int(0, 3):
            canvas.draw_image(left, right - 8, canvas.sample_int(30, 70))
        while canvas.y < bottom:
            canvas.draw_lines(canvas.sample_int(3, 7), left, right - 8, 4)


def _render_advertisement(canvas: _Canvas) -> None:
    for _ in range(canvas.sample_int(0, 2)):
        canvas.draw_heading()
    canvas.draw_image(
        canvas.sample_int(10, 90), _WIDTH - canvas.sample_int(10, 90), canvas.sample_int(50, 170)
    )
    canvas.draw_heading()
    canvas.draw_paragraphs(canvas.sample_int(0, 2))


def _render_note(canvas: _Canvas) -> None:
    for _ in range(canvas.sample_int(4, 13)):
        canvas.draw_handwriting(
            canvas.left + canvas.sample_int(0, 20), canvas.right - canvas.sample_int(0, 90)
        )


def _render_resume(canvas: _Canvas) -> None:
    canvas.draw_heading()
    for _ in range(canvas.sample_int(3, 6)):
        canvas.draw_text(canvas.left, canvas.left + canvas.sample_int(25, 45), 4)
        canvas.draw_lines(canvas.sample_int(2, 4), canvas.left + 55, canvas.right, 70)


_RENDERERS: dict[str, Callable[[_Canvas], None]] = {
    "letter": _render_letter,
    "invoice": _render_invoice,
    "form": _render_form,
    "memo": _render_memo,
    "article": _render_article,
    "advertisement": _render_advertisement,
    "note": _render_note,
    "resume": _render_resume,
}
