"""Decode TIFF files one page at a time.

libvips traverses every image file directory (IFD) each time it opens a page, which is quadratic in
the page count, and treats thumbnails as pages. So this module parses the IFD chain once, and
passes libvips a copy-on-write view whose chain contains only the requested page. The encodings that
libvips lacks or misreads are selected by their tags, and decoded by OpenCV or Pillow.
"""

import mmap
import struct
from contextlib import closing
from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np
import pyvips

from ticrl.data.decoders.base import (
    DecodedPage,
    FileContent,
    check_page_count,
    check_pixel_count,
    create_corrupt_file_error,
    create_view,
)
from ticrl.data.decoders.jpeg import END_MARKER
from ticrl.data.decoders.pillow import PillowDecoder
from ticrl.data.decoders.vips import convert_to_page, load_tiff, wrap_vips_errors
from ticrl.data.files import ReadErrorCode, UnreadableFileError


class _Tag(IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    STRIP_OFFSETS = 273
    STRIP_BYTE_COUNTS = 279
    EXTRA_SAMPLES = 338


_PARSED_TAGS = frozenset(_Tag)
_STRIP_TAGS = (_Tag.STRIP_OFFSETS, _Tag.STRIP_BYTE_COUNTS)
_MAX_VALUES_PER_TAG = 16
_REDUCED_RESOLUTION_BIT, _MASK_BIT = 0b001, 0b100
_PHOTOMETRIC_MIN_IS_WHITE, _PHOTOMETRIC_YCBCR = 0, 6
_PACKED_BITS_PER_SAMPLE = (10, 12, 14)
_UNSPECIFIED_EXTRA_SAMPLE = 0
# TIFF field type -> struct format.
_INTEGER_FORMATS = {3: "H", 4: "I", 16: "Q"}
_COMPRESSION_GROUP_3, _COMPRESSION_OLD_JPEG, _COMPRESSION_JPEG = 3, 6, 7
_UNSUPPORTED_COMPRESSIONS = {34661: "JBIG", 34712: "JPEG 2000"}
# Line noise corrupts single rows of a Group 3 fax, and the following rows still decode.
_MAX_CORRUPT_FAX_ROW_FRACTION = 0.02
_IFDS_PER_VIEW = 100


@dataclass(frozen=True)
class _Ifd:
    offset: int
    next_pointer_offset: int
    tags: dict[int, tuple[int, ...]]
    """The values of each tag. The strip tags have only the value of the last strip."""

    def get_value(self, tag: _Tag) -> int:
        """Return the first value of `tag`, or 0 if there is none."""
        return self.tags.get(tag, (0,))[0]

    @property
    def pixel_count(self) -> int:
        return self.get_value(_Tag.WIDTH) * self.get_value(_Tag.HEIGHT)

    @property
    def needs_opencv(self) -> bool:
        if self.get_value(_Tag.PHOTOMETRIC) == _PHOTOMETRIC_YCBCR:
            return self.get_value(_Tag.COMPRESSION) != _COMPRESSION_JPEG
        return self.get_value(_Tag.BITS_PER_SAMPLE) in _PACKED_BITS_PER_SAMPLE


class TiffDecoder:
    def __init__(self, content: FileContent) -> None:
        self._content = content
        view = create_view(self._content)
        self._byte_order = "<" if view[:2] == b"II" else ">"
        is_bigtiff = b"+" in view[2:4]
        self._pointer = struct.Struct(self._byte_order + ("Q" if is_bigtiff else "I"))
        self._entry_count = struct.Struct(self._byte_order + ("Q" if is_bigtiff else "H"))
        self._entry = struct.Struct(self._byte_order + ("HHQ8s" if is_bigtiff else "HHI4s"))
        # In classic TIFF and in BigTIFF, the offset of the first pointer equals the pointer size.
        self._first_pointer_offset = self._pointer.size
        try:
            self._page_ifds = self._read_page_ifds()
        except (struct.error, OverflowError, IndexError) as error:
            raise create_corrupt_file_error("TIFF") from error
        self.page_count = len(self._page_ifds)

    def decode_page(self, index: int, image_size: int | None, color: bool = False) -> DecodedPage:
        ifd, view = self._page_ifds[index], create_view(self._content)
        self._pointer.pack_into(view, self._first_pointer_offset, ifd.offset)
        self._pointer.pack_into(view, ifd.next_pointer_offset, 0)
        if ifd.get_value(_Tag.COMPRESSION) == _COMPRESSION_OLD_JPEG:
            return _decode_old_jpeg(bytes(view), ifd, image_size, color)
        if ifd.needs_opencv:
            image = _load_with_opencv(view, ifd)
            return convert_to_page(lambda: image, image_size, color)
        max_corrupt_rows = 0
        if ifd.get_value(_Tag.COMPRESSION) == _COMPRESSION_GROUP_3:
            max_corrupt_rows = int(ifd.get_value(_Tag.HEIGHT) * _MAX_CORRUPT_FAX_ROW_FRACTION)
        with wrap_vips_errors("TIFF", max_corrupt_rows):
            return convert_to_page(
                lambda: _drop_unspecified_channels(load_tiff(view), ifd), image_size, color
            )

    def close(self) -> None:
        """No handle stays open between calls."""

    def _read_page_ifds(self) -> list[_Ifd]:
        ifds_by_offset: dict[int, _Ifd] = {}
        view = create_view(self._content)
        (offset,) = self._pointer.unpack_from(view, self._first_pointer_offset)
        while offset and offset not in ifds_by_offset:
            ifds_by_offset[offset] = ifd = self._read_ifd(view, offset)
            (offset,) = self._pointer.unpack_from(view, ifd.next_pointer_offset)
            check_page_count(len(ifds_by_offset))
            if len(ifds_by_offset) % _IFDS_PER_VIEW == 0:
                view = create_view(self._content)
        page_ifds = _select_page_ifds(list(ifds_by_offset.values()))
        for ifd in page_ifds:
            check_pixel_count(ifd.get_value(_Tag.WIDTH), ifd.get_value(_Tag.HEIGHT))
            if compression := _UNSUPPORTED_COMPRESSIONS.get(ifd.get_value(_Tag.COMPRESSION)):
                raise UnreadableFileError(
                    ReadErrorCode.UNSUPPORTED, f"unsupported TIFF compression: {compression}"
                )
        return page_ifds

    def _read_ifd(self, view: mmap.mmap | bytearray, offset: int) -> _Ifd:
        (entry_count,) = self._entry_count.unpack_from(view, offset)
        start = offset + self._entry_count.size
        stop = start + entry_count * self._entry.size
        tags = {
            tag: self._read_values(view, tag, _INTEGER_FORMATS[field_type], count, field)
            for tag, field_type, count, field in self._entry.iter_unpack(view[start:stop])
            if tag in _PARSED_TAGS and field_type in _INTEGER_FORMATS and count
        }
        return _Ifd(offset, stop, tags)

    def _read_values(
        self, view: mmap.mmap | bytearray, tag: int, item_format: str, count: int, field: bytes
    ) -> tuple[int, ...]:
        item_size = struct.calcsize(self._byte_order + item_format)
        is_inline = count * item_size <= len(field)
        buffer, offset = (field, 0) if is_inline else (view, self._pointer.unpack(field)[0])
        if tag in _STRIP_TAGS:
            offset, count = offset + (count - 1) * item_size, 1
        layout = f"{self._byte_order}{min(count, _MAX_VALUES_PER_TAG)}{item_format}"
        return struct.unpack_from(layout, buffer, offset)


def _select_page_ifds(ifds: list[_Ifd]) -> list[_Ifd]:
    """Omit masks and thumbnails. Some scanners flag their pages as reduced resolution too."""

    def is_reduced(ifd: _Ifd) -> bool:
        return bool(ifd.get_value(_Tag.SUBFILE_TYPE) & _REDUCED_RESOLUTION_BIT)

    images = [ifd for ifd in ifds if not ifd.get_value(_Tag.SUBFILE_TYPE) & _MASK_BIT] or [ifds[0]]
    full_pixel_count = max((ifd.pixel_count for ifd in images if not is_reduced(ifd)), default=0)
    return [ifd for ifd in images if not is_reduced(ifd) or 2 * ifd.pixel_count >= full_pixel_count]


def _drop_unspecified_channels(image: pyvips.Image, ifd: _Ifd) -> pyvips.Image:
    """Remove the extra channels that are not alpha, such as a scanner's infrared channel."""
    extra_samples = ifd.tags.get(_Tag.EXTRA_SAMPLES, ())
    color_count = image.bands - len(extra_samples)
    if _UNSPECIFIED_EXTRA_SAMPLE not in extra_samples or color_count < 1:
        return image
    alpha_channels = [
        image[color_count + index]
        for index, sample_type in enumerate(extra_samples)
        if sample_type != _UNSPECIFIED_EXTRA_SAMPLE
    ]
    return (
        image[:color_count].bandjoin(alpha_channels[0]) if alpha_channels else image[:color_count]
    )


def _decode_old_jpeg(data: bytes, ifd: _Ifd, image_size: int | None, color: bool) -> DecodedPage:
    # libtiff pads truncated data. The byte counts of complete files are often too large.
    if sum(map(ifd.get_value, _STRIP_TAGS)) > len(data) and not data.endswith(END_MARKER):
        raise create_corrupt_file_error("TIFF")
    with closing(PillowDecoder(data, "TIFF")) as decoder:
        return decoder.decode_page(0, image_size, color)


def _load_with_opencv(view: mmap.mmap | bytearray, ifd: _Ifd) -> pyvips.Image:
    """Return the upright first page of `view`."""
    # OpenCV would print a warning for each private tag of a scanner.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    samples = cv2.imdecode(np.frombuffer(view, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise create_corrupt_file_error("TIFF")
    if ifd.tags.get(_Tag.PHOTOMETRIC) == (_PHOTOMETRIC_MIN_IS_WHITE,):
        samples = cv2.bitwise_not(samples)
    if samples.ndim == 3:
        # OpenCV's channel order is BGR or BGRA.
        samples = samples[..., [2, 1, 0, 3][: samples.shape[2]]]
    return pyvips.Image.new_from_array(samples)
