import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.data.decoding import capture_read_error, decode_file
from ticrl.data.decoders.factory import read_pages
from ticrl.data.files import UnreadableFileError

END_MARKER = b"\xff\xd9"
ENCODINGS = [("L", {}), ("RGB", {}), ("CMYK", {}), ("RGB", {"progressive": True})]
DEVIATIONS = {
    "no_end_marker": lambda data: data.removesuffix(END_MARKER),
    "bytes_in_header": lambda data: data.replace(b"\xff\xdb", b"extra\xff\xdb", 1),
    "bytes_before_restarts": lambda data: re.sub(rb"(?=\xff[\xd0-\xd7])", bytes(20), data),
    "bytes_before_end_marker": lambda data: data[:-2] + bytes(40) + END_MARKER,
    "bytes_after_end_marker": lambda data: data + b"trailer",
    "jfif_version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2"),
    "scan_parameters": lambda data: re.sub(
        rb"(\xff\xda\0.{4,10}?)\0\x3f\0", rb"\1\0\0\0", data, flags=re.DOTALL
    ),
}


@pytest.mark.parametrize(("mode", "options"), ENCODINGS)
@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_harmless_deviation_does_not_change_pixels(save_pages, draw_page, mode, options, deviation):
    image = Image.fromarray(draw_page()).convert(mode)
    path = save_pages("a.jpg", image, restart_marker_blocks=2, **options)
    expected = read_pages(path)
    path.write_bytes(DEVIATIONS[deviation](path.read_bytes()))
    np.testing.assert_array_equal(read_pages(path), expected)


@pytest.mark.parametrize(("mode", "options"), ENCODINGS)
@pytest.mark.parametrize("suffix", [b"", END_MARKER])
@pytest.mark.parametrize("restart_rows", [0, 1])
def test_harmless_warning_does_not_mask_truncation(
    save_pages, draw_page, mode, options, suffix, restart_rows
):
    image = Image.fromarray(draw_page()).convert(mode)
    path = save_pages("a.jpg", image, restart_marker_rows=restart_rows, **options)
    original = path.read_bytes()
    for data in (original, DEVIATIONS["bytes_in_header"](original)):
        for fraction in (0.2, 0.5, 0.9):
            path.write_bytes(data[: int(fraction * len(data))] + suffix)
            assert capture_read_error(path).reason == "damaged or cut-off JPEG"


def test_progressive_file_truncated_between_scans_is_rejected(save_pages):
    path = save_pages("a.jpg", progressive=True)
    data = path.read_bytes()
    for match in re.finditer(b"\xff\xda", data):
        path.write_bytes(data[: match.start()])
        assert capture_read_error(path).reason == "damaged or cut-off JPEG"


def test_zero_filled_tail_is_rejected(save_pages):
    path = save_pages("a.jpg")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert capture_read_error(path).reason == "damaged or cut-off JPEG"


def test_uniform_mid_gray_image_is_decoded(save_pages):
    path = save_pages("a.jpg", np.full((64, 64), 128, np.uint8))
    assert (decode_file(str(path), 8) == 128).all()


def test_warnings_of_other_threads_have_no_effect(save_pages):
    readable, truncated = save_pages("a.jpg"), save_pages("b.jpg")
    readable.write_bytes(DEVIATIONS["bytes_in_header"](readable.read_bytes()))
    truncated.write_bytes(truncated.read_bytes()[:3000])
    batch = [str(readable), str(truncated), str(save_pages("c.tif"))]

    def is_readable(path):
        try:
            return bool(read_pages(path, 16))
        except UnreadableFileError:
            return False

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: list(filter(is_readable, batch)), range(40))
    assert list(results) == [batch[::2]] * 40
