import numpy as np
import pytest

from ticrl.models.encoders import EncoderConfig, EncoderOutput
from ticrl.scoring.feature_cache import PIXEL_FEATURES_COLUMN, load_or_extract_features
from ticrl.storage.shards import ShardedArray

KEYS = np.array([f"page-{index}" for index in range(6)])
PIXELS = ShardedArray.from_array(np.arange(6.0)[:, None])


@pytest.fixture
def create_config(tmp_path, monkeypatch):
    monkeypatch.setenv("TICRL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text("{}")
    return lambda *names: EncoderConfig(str(tmp_path), tuple(map(EncoderOutput, names)))


def test_each_encoder_extracts_only_its_cache_misses(create_config):
    calls = []

    def extract_features(request, pixels):
        names = [output.name for config in request.encoder_configs for output in config.outputs]
        names += [PIXEL_FEATURES_COLUMN] * request.include_pixel_features
        calls.append((names, len(pixels)))
        yield np.arange(len(pixels)), {name: pixels[:] * len(name) for name in names}

    first, second = create_config("a", "bb"), create_config("ccc")
    load_or_extract_features(KEYS[:4], PIXELS.select_rows(np.arange(4)), [first], extract_features)
    load_or_extract_features(KEYS, PIXELS, [first, second], extract_features)
    features = load_or_extract_features(KEYS, PIXELS, [second, first], extract_features)

    first_columns = ["a", "bb", PIXEL_FEATURES_COLUMN]
    assert calls == [(first_columns, 4), (first_columns, 2), (["ccc"], 6)]
    assert features.embeddings.keys() == {"a", "bb", "ccc"}
    for name, embeddings in features.embeddings.items():
        np.testing.assert_array_equal(embeddings[:], PIXELS[:] * len(name))


def test_duplicate_output_names_are_rejected(create_config):
    with pytest.raises(ValueError, match="unique"):
        load_or_extract_features(KEYS, PIXELS, [create_config("a"), create_config("a", "b")], None)
