import hashlib

import huggingface_hub.constants
import pytest

from ticrl import InputError
from ticrl.models.hub import hash_model_files, resolve_model_directory


def test_partially_cached_model_is_downloaded(tmp_path, monkeypatch):
    complete_directory = resolve_model_directory("facebook/dinov2-small")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(complete_directory / name)
    cached_config = str(tmp_path / "config.json")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: cached_config)
    monkeypatch.setattr("ticrl.models.hub._download_model", lambda _: complete_directory)
    assert resolve_model_directory("facebook/dinov2-small") == complete_directory


def test_error_for_name_without_owner_shows_full_name():
    with pytest.raises(InputError, match=r"timm/resnet34\.a1_in1k"):
        resolve_model_directory("resnet34")


def test_model_digest_is_cached_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("ticrl.data.hashing._MIN_FILE_AGE_NS", 0)
    (tmp_path / "config.json").write_bytes(b"{}")
    for weights in (b"original", b"fine-tuned"):
        (tmp_path / "model.safetensors").write_bytes(weights)
        file_digests = b"".join(hashlib.sha256(each).digest() for each in (b"{}", weights))
        expected = hashlib.sha256(file_digests).hexdigest()[:16]
        assert hash_model_files(str(tmp_path)) == expected
        with monkeypatch.context() as patch:
            patch.delattr("hashlib.file_digest")
            assert hash_model_files(str(tmp_path)) == expected


def test_download_limits_the_timeout_to_what_a_selector_accepts(monkeypatch):
    def download_file(name, filename):
        raise OSError(f"timeout {huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT}")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    with pytest.raises(InputError, match=r"timeout 86400\)"):
        resolve_model_directory("owner/uncached-model")
