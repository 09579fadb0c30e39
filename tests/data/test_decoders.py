import csv
import os
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pillow_heif
import pytest
import pyvips
from PIL import Image, ImageOps

import ticrl
from tests.data.decoding import capture_read_error, compute_mean_error, decode_file
from ticrl.data.decoders.factory import read_pages
from ticrl.data.files import ReadErrorCode

pillow_heif.register_heif_opener()


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("gray.png", "L", {}),
        ("palette.png", "P", {}),
        ("bilevel.png", "1", {}),
        ("color.jpg", "RGB", {"quality": 95}),
        ("progressive.jpg", "L", {"quality": 95, "progressive": True}),
        ("cmyk.jpg", "CMYK", {"quality": 95}),
        ("cmyk.tif", "CMYK", {}),
        ("palette.tif", "P", {"compression": "tiff_lzw"}),
        ("fax3.tif", "1", {"compression": "group3"}),
        ("fax4.tif", "1", {"compression": "group4"}),
        ("jpeg.tif", "RGB", {"compression": "jpeg", "quality": 95}),
        ("big.tif", "L", {"big_tiff": True}),
        ("page.webp", "RGB", {"lossless": True}),
        ("page.gif", "L", {}),
        ("page.avif", "RGB", {"quality": 95, "speed": 10}),
        ("page.bmp", "1", {}),
        ("palette.bmp", "P", {}),
        ("page.jp2", "RGB", {}),
        ("page.j2k", "L", {}),
        ("page.pbm", "1", {}),
        ("page.ppm", "RGB", {}),
        ("page.heic", "RGB", {"quality": 95}),
        ("ycbcr.tif", "YCbCr", {}),
        ("ycbcr-lzw.tif", "YCbCr", {"compression": "tiff_lzw"}),
        ("tiff-misnamed.jpg", "L", {"format": "TIFF"}),
        ("page.pdf", "L", {"resolution": 200, "quality": 95}),
    ],
)
def test_supported_formats_decode(save_pages, draw_page, name, mode, options):
    page = np.where(draw_page() < 200, 0, 255).astype(np.uint8)
    (decoded,) = ticrl.read_pages(save_pages(name, Image.fromarray(page).convert(mode), **options))
    assert decoded.dtype == np.uint8
    assert compute_mean_error(decoded, page) < (5 if mode == "CMYK" else 1.5)


@pytest.mark.parametrize(
    ("name", "dtype", "scale"),
    [
        ("a.png", "<u2", 257),
        ("a.tif", "<u2", 257),
        ("a.tif", ">u2", 257),
        ("a.tif", "f4", 1 / 255),
        ("a.tif", "f4", 1),
        ("a.tif", "f4", 257),
        ("a.tif", "<u2", 1),
        ("a.png", "<u2", 1023 / 255),
        ("a.tif", "<u2", 4095 / 255),
        ("a.tif", "<u2", 16383 / 255),
        ("a.pgm", "<u2", 257),
        ("a.jp2", "<u2", 257),
    ],
)
def test_high_bit_depth_is_scaled_without_clipping(save_pages, draw_page, name, dtype, scale):
    page = draw_page()
    assert (
        compute_mean_error(
            read_pages(save_pages(name, (page * float(scale)).astype(dtype)))[0], page
        )
        == 0
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jp2"])
@pytest.mark.parametrize("color_channels", [1, 3])
def test_alpha_is_composited_on_white(save_pages, draw_page, name, color_channels):
    page = draw_page()
    black_ink = np.dstack([np.zeros_like(page)] * color_channels + [255 - page])
    assert compute_mean_error(read_pages(save_pages(name, black_ink, lossless=True))[0], page) < 0.1


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(save_pages, draw_page, name, orientation):
    image = Image.fromarray(draw_page())
    tags = image.getexif()
    tags[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(image))
    path = (
        save_pages(name, image, exif=tags, quality=95)
        if "jpg" in name
        else save_pages(name, image, exif=tags)
    )
    assert compute_mean_error(read_pages(path)[0], upright) < 1.5
    resized = cv2.resize(upright, (64, 64), interpolation=cv2.INTER_AREA)
    assert compute_mean_error(decode_file(str(path), 64)[0], resized) < 1


def test_fax_aspect_ratio_is_corrected(save_pages):
    path = save_pages("fax.tif", np.ones((98, 204), bool), compression="group3", dpi=(204, 98))
    assert read_pages(path)[0].shape == (204, 204)


@pytest.mark.parametrize("name", ["a.tif", "a.pdf"])
def test_page_order_is_preserved(save_pages, name):
    pages = [np.full((40 + 8 * index, 48), 10 * index, np.uint8) for index in range(20)]
    decoded = decode_file(str(save_pages(name, *pages)), 16)
    np.testing.assert_allclose(decoded.mean(axis=(1, 2)), np.arange(20) * 10, atol=2)


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.heic"])
def test_each_frame_is_a_page(save_pages, name):
    frames = [np.full((64, 64), gray, np.uint8) for gray in (200, 50, 120)]
    decoded = decode_file(str(save_pages(name, *frames)), 16)
    np.testing.assert_allclose(decoded.mean(axis=(1, 2)), [200, 50, 120], atol=2)


def test_heic_orientation_is_applied_once(save_pages):
    image = Image.linear_gradient("L").resize((64, 96))
    tags = image.getexif()
    tags[0x0112] = 6
    (page,) = read_pages(save_pages("a.heic", image, exif=tags.tobytes()))
    assert compute_mean_error(page, np.rot90(image, -1)) < 2


def test_tiff_thumbnails_are_ignored(tmp_path):
    pyvips.Image.black(600, 600).tiffsave(tmp_path / "a.tif", pyramid=True, tile=True)
    assert Image.open(tmp_path / "a.tif").n_frames > 1
    assert [page.shape for page in read_pages(tmp_path / "a.tif")] == [(600, 600)]


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_downscaling_matches_area_interpolation(save_pages, draw_page, name):
    page = cv2.resize(draw_page(), (1600, 2400), interpolation=cv2.INTER_NEAREST)
    expected = cv2.resize(page, (100, 100), interpolation=cv2.INTER_AREA)
    assert compute_mean_error(decode_file(str(save_pages(name, page)), 100)[0], expected) < 0.5


@pytest.mark.parametrize(
    ("name", "count", "mode", "options"),
    [
        ("a.jpg", 1, "L", {}),
        ("a.jpg", 1, "L", {"progressive": True}),
        ("a.png", 1, "L", {}),
        ("a.webp", 1, "L", {}),
        ("a.gif", 1, "L", {}),
        ("a.gif", 3, "L", {}),
        ("a.webp", 3, "L", {}),
        ("a.png", 3, "L", {}),
        ("a.bmp", 1, "L", {}),
        ("a.jp2", 1, "L", {}),
        ("a.pgm", 1, "L", {}),
        ("a.heic", 1, "L", {}),
        ("a.tif", 1, "YCbCr", {}),
        ("a.tif", 1, "L", {}),
        ("a.tif", 3, "L", {}),
        ("a.tif", 3, "1", {"compression": "group4"}),
        ("a.pdf", 3, "L", {}),
    ],
)
def test_truncated_file_is_rejected(save_pages, draw_page, name, count, mode, options):
    path = save_pages(
        name, *(Image.fromarray(draw_page()).convert(mode) for _ in range(count)), **options
    )
    content = path.read_bytes()
    for size in np.linspace(20, 0.97 * len(content), 12).astype(int):
        path.write_bytes(content[:size])
        assert capture_read_error(path).code is ReadErrorCode.CORRUPT


@pytest.mark.parametrize("compression", ["group3", "group4"])
def test_fax_with_many_corrupt_rows_is_rejected(save_pages, draw_page, compression):
    path = save_pages("a.tif", draw_page("article") > 128, compression=compression)
    tags, content = Image.open(path).tag_v2, bytearray(path.read_bytes())
    (start,), (size,) = tags[273], tags[279]
    content[start + size // 2 : start + size] = bytes(size - size // 2)
    path.write_bytes(content)
    assert capture_read_error(path).reason == "damaged or cut-off TIFF"


def test_fax_with_one_corrupt_row_is_decoded(save_pages, draw_page):
    page = draw_page("article") > 128
    path = save_pages("a.tif", page, compression="group3")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x55
    path.write_bytes(content)
    assert compute_mean_error(read_pages(path)[0], page * 255) < 1


def test_encrypted_pdf_is_rejected(save_pages):
    path = save_pages("a.pdf")
    encryption_entry = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O (%s) /U (%s) >> /Root"
    head, _, tail = path.read_bytes().rpartition(b"/Root")
    path.write_bytes(head + encryption_entry % (b"o" * 32, b"u" * 32) + tail)
    assert capture_read_error(path).code is ReadErrorCode.ENCRYPTED


@pytest.mark.parametrize(
    ("content", "code", "reason"),
    [
        (b"", ReadErrorCode.EMPTY, "empty file"),
        (b"path,label\n1,2\n", ReadErrorCode.UNSUPPORTED, "unsupported format"),
        (
            b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>',
            ReadErrorCode.UNSUPPORTED,
            "unsupported format",
        ),
        (b"PK\3\4%PDF-1.7", ReadErrorCode.UNSUPPORTED, "unsupported format: ZIP"),
        (b"P5 99999 99999 255 ", ReadErrorCode.TOO_LARGE, "too large"),
        (b"II*\0\0\0\0\0", ReadErrorCode.CORRUPT, "damaged or cut-off"),
        (b"II+\0\x08\0\0\0" + b"\xff" * 8, ReadErrorCode.CORRUPT, "damaged or cut-off"),
    ],
)
def test_invalid_content_is_rejected_with_code_and_reason(tmp_path, content, code, reason):
    (tmp_path / "a.png").write_bytes(content)
    error = capture_read_error(tmp_path / "a.png")
    assert error.code is code
    assert error.reason.startswith(reason)


def test_missing_files_directories_and_fifos_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    errors = [capture_read_error(tmp_path / name) for name in ("missing", "", "pipe")]
    assert [(error.code, error.reason) for error in errors] == [
        (ReadErrorCode.NOT_FOUND, "file not found"),
        (ReadErrorCode.NOT_A_FILE, "a directory, not a file"),
        (ReadErrorCode.NOT_A_FILE, "not a file"),
    ]


def test_decoding_is_thread_safe(save_pages, draw_page):
    paths = [save_pages(name, draw_page(), draw_page()) for name in ("a.pdf", "b.pdf", "a.tif")]
    expected = [decode_file(str(path), 32) for path in paths]
    with ThreadPoolExecutor(4) as pool:
        decoded = list(pool.map(lambda path: decode_file(str(path), 32), paths * 10))
    np.testing.assert_array_equal(decoded, expected * 10)


def assert_file_matches(path, page_count, mean_gray):
    if page_count in ("unreadable", "skip"):
        assert capture_read_error(path).code in (ReadErrorCode.CORRUPT, ReadErrorCode.UNSUPPORTED)
        return
    pages = read_pages(path)
    assert len(pages) == int(page_count), path
    assert pages[0].mean() == pytest.approx(int(mean_gray), abs=5), path


@pytest.mark.slow
def test_irregular_files_match_expected_values(real_data_directory):
    with (real_data_directory / "ingest/expected.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if not row["labels"]]
    assert rows
    for row in rows:
        path = real_data_directory / "ingest" / row["input"]
        assert_file_matches(path, row["page_count"], row["first_page_mean_gray"])


@pytest.mark.slow
def test_real_files_match_imagemagick_and_poppler(real_data_directory):
    with (real_data_directory / "formats-expected.csv").open() as file:
        for name, page_count, mean_gray in list(csv.reader(file))[1:]:
            assert_file_matches(real_data_directory / "formats" / name, page_count, mean_gray)
    for rotated in (real_data_directory / "formats").glob("*orientation6*"):
        reference = rotated.with_name(rotated.name.replace("6", "1_reference"))
        assert compute_mean_error(read_pages(rotated)[0], read_pages(reference)[0]) < 5
