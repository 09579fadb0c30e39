import struct
import subprocess
import sys
import zlib

import numpy as np
import pypdfium2 as pdfium
import pytest

from tests.data.decoding import decode_file
from ticrl.data.decoders.base import MAX_PAGES
from ticrl.data.files import UnreadableFileError

MEMORY_SCRIPT = """
import re, sys
from pathlib import Path
from ticrl.data.decoders.factory import iter_pages
from ticrl.data.files import UnreadableFileError

def read_status_megabytes(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

before = read_status_megabytes("VmHWM")
for path in sys.argv[1:]:
    try:
        print(sum(1 for _ in iter_pages(path, 64)))
    except UnreadableFileError as error:
        print(error.code.name)
print(read_status_megabytes("VmHWM") - before)
""".strip()


def write_blank_png(path, width, height):
    def encode_chunk(chunk_type, body):
        checksum = struct.pack(">I", zlib.crc32(chunk_type + body))
        return struct.pack(">I", len(body)) + chunk_type + body + checksum

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = zlib.compress((b"\0" + b"\xff" * -(-width // 8)) * height, 1)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )
    return path


def write_blank_tiff(path, page_count, width=8, height=8):
    """Group 4 encodes a repeated row in one bit, and all pages share one strip."""
    strip = b"\xff" * (height // 8 + 1)
    tags = {256: width, 257: height, 258: 1, 259: 4, 262: 0, 273: 8, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    ifd = struct.pack("<H", len(tags)) + entries
    offsets = [8 + len(strip) + page * (len(ifd) + 4) for page in range(page_count)]
    first, *pointers = (struct.pack("<I", offset) for offset in [*offsets, 0])
    path.write_bytes(b"II*\0" + first + strip + b"".join(ifd + pointer for pointer in pointers))
    return path


def write_blank_pdf(path, page_count, points=600):
    document = pdfium.PdfDocument.new()
    for _ in range(page_count):
        document.new_page(points, points).close()
    document.save(path)
    document.close()
    return path


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_peak_memory_is_bounded_for_large_files(tmp_path):
    expected = {
        write_blank_tiff(tmp_path / "a0.tif", 1, 9933, 14043): "1",
        write_blank_tiff(tmp_path / "long.tif", 2000): "2000",
        write_blank_pdf(tmp_path / "long.pdf", 2000): "2000",
        write_blank_pdf(tmp_path / "wide.pdf", 1, points=14400): "1",
        write_blank_png(tmp_path / "strip.png", 1_000_000, 1): "1",
        write_blank_png(tmp_path / "huge.png", 20000, 20000): "TOO_LARGE",
        write_blank_tiff(tmp_path / "huge.tif", 1, 100_000, 100_000): "TOO_LARGE",
        write_blank_tiff(tmp_path / "over-limit.tif", MAX_PAGES + 1): "TOO_MANY_PAGES",
    }
    command = [sys.executable, "-c", MEMORY_SCRIPT, *expected]
    *results, growth = subprocess.check_output(command, text=True).splitlines()
    assert results == list(expected.values())
    assert int(growth) < 100


def test_pdf_over_page_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("ticrl.data.decoders.base.MAX_PAGES", 3)
    with pytest.raises(UnreadableFileError, match="too many pages"):
        decode_file(str(write_blank_pdf(tmp_path / "a.pdf", 4)), 32)


def test_pdf_with_image_over_pixel_limit_is_rejected(save_pages):
    path = save_pages("a.pdf", np.zeros((10001, 8), np.uint8))
    path.write_bytes(path.read_bytes().replace(b"/Width 8", b"/Width 60000"))
    with pytest.raises(UnreadableFileError, match="too large"):
        decode_file(str(path), 32)
