import struct

import cv2
import numpy as np
import pytest
import pyvips

from tests.data.decoding import capture_read_error, compute_mean_error
from ticrl.data.decoders.factory import read_pages
from ticrl.data.files import ReadErrorCode

PAGE = np.add.outer(np.arange(48), 3 * np.arange(64)).astype(np.uint8)
OPAQUE, TRANSPARENT = np.full_like(PAGE, 255), np.zeros_like(PAGE)


def write_tiff(path, *pages, byte_order="<"):
    """Write each (strip, tags) of `pages`, the IFD before the strip. `tags` override defaults."""
    data = (b"II*\0" if byte_order == "<" else b"MM\0*") + struct.pack(f"{byte_order}I", 8)
    for index, (strip, overrides) in enumerate(pages):
        tags = {256: 64, 257: 48, 258: 8, 259: 1, 262: 1, 273: 0, 277: 1, 279: len(strip)}
        tags |= overrides
        tags[273] = len(data) + 6 + 12 * len(tags)
        data += struct.pack(f"{byte_order}H", len(tags))
        for tag, value in sorted(tags.items()):
            values = np.atleast_1d(value)
            field = values.astype(f"{byte_order}u2").tobytes()
            data += struct.pack(f"{byte_order}HHI4s", tag, 3, len(values), field)
        next_offset = tags[273] + len(strip) if index + 1 < len(pages) else 0
        data += struct.pack(f"{byte_order}I", next_offset) + strip
    path.write_bytes(data)
    return path


def interleave(*channels):
    return np.dstack(channels).astype(np.uint8).tobytes()


def pack_bits(samples, bit_count):
    scaled = (samples / 255 * (2**bit_count - 1)).round().astype(int)
    return np.packbits(scaled[..., None] >> np.arange(bit_count)[::-1] & 1).tobytes()


def subsample_ycbcr(luma):
    blocks = [luma[row::2, column::2] for row in (0, 1) for column in (0, 1)]
    return interleave(*blocks, *[np.full_like(blocks[0], 128)] * 2)


NEUTRAL = np.full_like(PAGE, 128)
LIGHTNESS = cv2.cvtColor(np.dstack([PAGE] * 3), cv2.COLOR_RGB2Lab)[..., 0]
ENCODINGS = {
    "ycbcr": (interleave(PAGE, NEUTRAL, NEUTRAL), {262: 6, 277: 3, 530: (1, 1)}),
    "subsampled_ycbcr": (subsample_ycbcr(PAGE), {262: 6, 277: 3, 530: (2, 2)}),
    "lab_alpha": (interleave(LIGHTNESS, 0 * PAGE, 0 * PAGE, OPAQUE), {262: 8, 277: 4, 338: 2}),
    "gray_extra": (interleave(PAGE, TRANSPARENT), {277: 2, 338: 0}),
    "rgb_extra": (interleave(PAGE, PAGE, PAGE, TRANSPARENT), {262: 2, 277: 4, 338: 0}),
    "extra_then_alpha": (interleave(0 * PAGE, NEUTRAL, 255 - PAGE), {277: 3, 338: (0, 2)}),
    "10_bit": (pack_bits(PAGE, 10), {258: 10}),
    "12_bit": (pack_bits(PAGE, 12), {258: 12}),
    "12_bit_min_is_white": (pack_bits(255 - PAGE, 12), {258: 12, 262: 0}),
    "12_bit_rgb": (pack_bits(np.dstack([PAGE] * 3), 12), {258: 12, 262: 2, 277: 3}),
    "old_jpeg": (cv2.imencode(".jpg", PAGE)[1].tobytes(), {259: 6}),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("byte_order", "<>")
def test_encoding_is_decoded_upright(tmp_path, encoding, byte_order):
    strip, tags = ENCODINGS[encoding]
    pages = (strip, tags), (strip, tags | {274: 6})
    first, second = read_pages(write_tiff(tmp_path / "a.tif", *pages, byte_order=byte_order))
    assert compute_mean_error(first, PAGE) < 1.5
    assert compute_mean_error(second, np.rot90(PAGE, -1)) < 1.5


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_strip_is_rejected(tmp_path, encoding):
    strip, tags = ENCODINGS[encoding]
    path = write_tiff(tmp_path / "a.tif", (strip, tags))
    path.write_bytes(path.read_bytes()[: -len(strip) // 4])
    assert capture_read_error(path).code is ReadErrorCode.CORRUPT


@pytest.mark.parametrize(
    ("subfile_types", "heights", "expected_heights"),
    [
        ((3, 3, 3), (48, 8, 48), [48, 8, 48]),
        ((0, 1, 1), (48, 48, 44), [48, 48, 44]),
        ((1, 0, 1, 2), (8, 48, 8, 10), [48, 10]),
        ((0, 4), (48, 48), [48]),
    ],
)
def test_only_thumbnails_and_masks_are_omitted(tmp_path, subfile_types, heights, expected_heights):
    pages = [
        (PAGE[:height].tobytes(), {254: subfile_type, 257: height})
        for subfile_type, height in zip(subfile_types, heights, strict=True)
    ]
    assert list(map(len, read_pages(write_tiff(tmp_path / "a.tif", *pages)))) == expected_heights


@pytest.mark.parametrize(("white", "opaque"), [(4095, 65535), (4095, 4095), (65535, 65535)])
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_alpha_does_not_set_the_white_level(tmp_path, name, white, opaque):
    samples = np.dstack([PAGE * (white / 255)] * 3 + [np.full(PAGE.shape, opaque)])
    cv2.imwrite(str(tmp_path / "a.png"), samples.astype(np.uint16))
    pyvips.Image.pngload(tmp_path / "a.png").tiffsave(tmp_path / "a.tif")
    assert compute_mean_error(read_pages(tmp_path / name)[0], PAGE) < 1


def test_dark_ink_on_a_transparent_background_stays_dark(tmp_path):
    samples = np.full((16, 16, 4), 10 * 257, np.uint16)
    samples[..., 3] = np.eye(16) * 65535
    cv2.imwrite(str(tmp_path / "a.png"), samples)
    np.testing.assert_array_equal(read_pages(tmp_path / "a.png")[0], 255 - 245 * np.eye(16))
