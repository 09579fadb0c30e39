import io
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.decoding import capture_read_error, decode_file
from ticrl.data.decoders.factory import read_pages
from ticrl.data.files import ReadErrorCode

FONT = b"/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
BLACK_HALF = b"0 0 200 100 re f"


def encode_stream(data, entries=b""):
    return b"<<%s/Length %d>>stream\n%s\nendstream" % (entries, len(data), data)


def write_pdf(path, content=BLACK_HALF, *, catalog=b"", page=b"", x_object=b"null"):
    """Write one page of 200 x 200 points. `x_object` is object 5, and has the name /X."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalog,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Contents 4 0 R"
        b"/Resources<<%s/XObject<</X 5 0 R>>>>%s>>" % (FONT, page),
        encode_stream(content),
        x_object,
    ]
    data, xref = b"%PDF-1.7\n", b"xref\n0 6\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        xref += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    trailer = b"trailer\n<</Size 6/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n" % len(data)
    path.write_bytes(data + xref + trailer)
    return path


def encode_image(image, **options):
    buffer = io.BytesIO()
    image.save(buffer, **options)
    return buffer.getvalue()


def encode_fax(image, compression):
    data = encode_image(image.convert("1"), format="TIFF", compression=compression)
    tags = Image.open(io.BytesIO(data)).tag_v2
    return data[tags[273][0] :][: tags[279][0]]


FAX_ENTRIES = b"/BitsPerComponent 1/Filter/CCITTFaxDecode/DecodeParms<</Columns 256/BlackIs1 true"
IMAGE_ENCODINGS = {
    "raw": (b"", Image.Image.tobytes),
    "flate": (b"/Filter/FlateDecode", lambda image: zlib.compress(image.tobytes())),
    "flate_predictor": (
        b"/Filter/FlateDecode/DecodeParms<</Predictor 15/Columns 256>>",
        lambda image: zlib.compress(np.pad(image, [(0, 0), (1, 0)]).tobytes()),
    ),
    "1_bit": (b"/BitsPerComponent 1", lambda image: image.convert("1").tobytes()),
    "4_bit": (
        b"/BitsPerComponent 4",
        lambda image: (np.asarray(image)[:, ::2] // 16 * 17).tobytes(),
    ),
    "jpeg": (b"/Filter/DCTDecode", lambda image: encode_image(image, format="JPEG")),
    "jpeg_without_end_marker": (
        b"/Filter/DCTDecode",
        lambda image: encode_image(image, format="JPEG")[:-2],
    ),
    "jpeg_2000": (b"/Filter/JPXDecode", lambda image: encode_image(image, format="JPEG2000")),
    "group_4": (FAX_ENTRIES + b"/K -1>>", lambda image: encode_fax(image, "group4")),
    "group_3": (FAX_ENTRIES + b">>", lambda image: encode_fax(image, "group3")),
}


def write_image_pdf(path, page, encoding, fraction=1.0):
    entries, encode = IMAGE_ENCODINGS[encoding]
    data = encode(Image.fromarray(page))
    entries += b"/Subtype/Image/Width 256/Height %d/ColorSpace/DeviceGray" % len(page)
    if b"BitsPerComponent" not in entries:
        entries += b"/BitsPerComponent 8"
    x_object = encode_stream(data[: int(fraction * len(data))], entries)
    return write_pdf(path, b"200 0 0 200 0 0 cm /X Do", x_object=x_object)


@pytest.mark.parametrize("encoding", IMAGE_ENCODINGS)
def test_complete_image_is_rendered(tmp_path, draw_page, encoding):
    page = draw_page("article")
    (rendered,) = read_pages(write_image_pdf(tmp_path / "a.pdf", page, encoding))
    assert rendered.mean() == pytest.approx(page.mean(), abs=4)


@pytest.mark.parametrize("encoding", [name for name in IMAGE_ENCODINGS if name != "group_3"])
@pytest.mark.parametrize("fraction", [0.1, 0.45, 0.9])
def test_truncated_image_is_rejected(tmp_path, draw_page, encoding, fraction):
    path = write_image_pdf(tmp_path / "a.pdf", draw_page("article"), encoding, fraction)
    assert capture_read_error(path).reason == "damaged or cut-off image inside a PDF"


@pytest.mark.parametrize(
    "modify",
    [
        lambda data: b"X-Header: value\n" * 5 + data,
        lambda data: b"X-Header: value\n" * 5000 + data,
        lambda data: data + bytes(100_000),
        lambda data: data + b"<html>footer</html>" * 1000,
        lambda data: data[:-2],
        lambda data: data.partition(b"%%EOF")[0],
        lambda data: data.partition(b"startxref")[0],
    ],
)
def test_irregular_header_or_end_marker_does_not_change_pixels(tmp_path, modify):
    path = write_pdf(tmp_path / "a.pdf")
    expected = decode_file(str(path), 32)
    path.write_bytes(modify(path.read_bytes()))
    np.testing.assert_array_equal(decode_file(str(path), 32), expected)


def test_truncated_incremental_update_is_rejected(tmp_path):
    path = write_pdf(tmp_path / "a.pdf")
    path.write_bytes(path.read_bytes() + b"4 0 obj\n<</Length 900>>stream\n0 0")
    assert capture_read_error(path).reason == "damaged or cut-off PDF"


@pytest.mark.parametrize("catalog", [b"", b"/AcroForm<</Fields[]>>"])
def test_form_field_is_rendered(tmp_path, catalog):
    widget = b"/Annots[<</Subtype/Widget/FT/Tx/T(a)/V(b)/F 4/Rect[0 0 200 200]/AP<</N 5 0 R>>>>]"
    appearance = encode_stream(BLACK_HALF, b"/Subtype/Form/BBox[0 0 200 200]")
    path = write_pdf(tmp_path / "a.pdf", b"", catalog=catalog, page=widget, x_object=appearance)
    assert read_pages(path)[0].mean() == pytest.approx(127.5, abs=2)


def test_only_dynamic_xfa_is_rejected(tmp_path):
    path, form = tmp_path / "a.pdf", b"/AcroForm<</Fields[]/XFA[]>>"
    notice = b"BT /F 5 Tf 9 99 Td (If this message is not eventually replaced by the proper) Tj ET"
    assert read_pages(write_pdf(path, catalog=form))[0].mean() == pytest.approx(127.5, abs=2)
    assert "XFA" in capture_read_error(write_pdf(path, notice, catalog=form)).reason
    assert (
        "XFA" in capture_read_error(write_pdf(path, catalog=form + b"/NeedsRendering true")).reason
    )


def test_empty_crop_box_is_rejected(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", page=b"/CropBox[700 900 800 1000]")
    assert "page 1 has an empty crop box" in capture_read_error(path).reason


def test_archive_of_pdf_files_is_rejected(tmp_path):
    path = write_pdf(tmp_path / "a.pdf")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(path, "a.pdf")
    assert capture_read_error(tmp_path / "a.tar").reason == "unsupported format: tar archive"
    path.write_bytes((b"member header\n" + path.read_bytes()) * 2)
    assert capture_read_error(path).code is ReadErrorCode.UNSUPPORTED
