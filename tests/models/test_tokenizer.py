import shutil

import numpy as np
import pytest

import ticrl
from tests.models import tiny_models
from ticrl.data.ocr import decode_words, recognize_words
from ticrl.models.factory import load_model_spec
from ticrl.models.tokenizer import Tokenizer


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("tesseract"), reason="requires tesseract")
@pytest.mark.parametrize("save_model", [tiny_models.save_layoutlmv3, tiny_models.save_udop])
def test_words_have_boxes_and_blank_page_tokenizes_in_any_batch(save_model, tmp_path):
    data = tiny_models.write_text_dataset(tmp_path / "data", pages_per_class=1)
    (page,) = ticrl.read_pages(data / "bill" / "0.png")
    blank_page = np.full_like(page, 255)
    ocr_results = np.stack([recognize_words(image, "eng") for image in (page, blank_page)])
    words, boxes = decode_words(ocr_results[0])
    rows, columns = np.nonzero(page < 128)
    assert words == tiny_models.TEXT_BY_CLASS["bill"].split()
    assert boxes[0][:2] == pytest.approx([columns.min() / 0.3, rows.min() / 0.4], abs=10)
    assert decode_words(ocr_results[1]) == ([], [])

    tokenizer = Tokenizer(load_model_spec(str(save_model(tmp_path / "model")), 32, 2).architecture)
    np.testing.assert_array_equal(tokenizer(ocr_results)[1], tokenizer(ocr_results[1:])[0])
