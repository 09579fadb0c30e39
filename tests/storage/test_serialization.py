import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from ticrl.errors import InputError
from ticrl.storage.directory import Directory
from ticrl.storage.serialization import (
    TensorFormat,
    dump_tensors,
    hash_tensors,
    load_checkpoint,
    load_tensors,
    parse_yaml_value,
    read_yaml,
    save_checkpoint,
)
from ticrl.workflows.context import RunContext
from ticrl.workflows.run_directory import RunDirectory
from ticrl.workflows.sweep import read_sweep_spec

FORMAT = TensorFormat("example", 1)
ARRAYS = {
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.array(3),
    "empty": np.empty((0, 2), np.float16),
    "mask": np.array([True, False]),
}
HEADER = {"classes": ["é", "b"], "weights": {"10": 0.1, "2": 1e-300}}


def assert_same_content(arrays, header):
    assert header == {"kind": "example", "format_version": 1, **HEADER}
    assert arrays.keys() == ARRAYS.keys()
    for name, values in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], values, strict=True)


@pytest.mark.slow
def test_no_bit_flip_or_truncation_loads_other_content(tmp_path):
    path, content = tmp_path / "file", dump_tensors(ARRAYS, FORMAT, HEADER)
    path.write_bytes(content)
    assert_same_content(*load_tensors(path, FORMAT))
    rng = np.random.default_rng(0)
    for offset in range(len(content)):
        flipped = bytearray(content)
        flipped[offset] ^= 1 << rng.integers(8)
        for corrupt_content in (flipped, content[:offset]):
            path.write_bytes(corrupt_content)
            try:
                arrays, header = load_tensors(path, FORMAT)
            except InputError:
                continue
            # Only the name of the checksum's key may have changed.
            del header[next(key for key in header if key.startswith("check") or "xxh" in key)]
            assert_same_content(arrays, header)


def test_integer_header_keys_keep_the_checksum_valid(tmp_path):
    (tmp_path / "file").write_bytes(dump_tensors({}, FORMAT, {"ids": {2: "a", 10: "b"}}))
    assert load_tensors(tmp_path / "file", FORMAT)[1]["ids"] == {"2": "a", "10": "b"}


def test_file_without_checksum_loads_and_keeps_its_digest(tmp_path):
    metadata = json.dumps({"kind": "example", "format_version": 1, **HEADER}, sort_keys=True)
    arrays = {name: values.copy() for name, values in ARRAYS.items()}
    content = safetensors.numpy.save(arrays, {"ticrl": metadata})
    (tmp_path / "file").write_bytes(content)

    assert_same_content(*load_tensors(tmp_path / "file", FORMAT))
    assert hash_tensors(ARRAYS, FORMAT, HEADER) == hashlib.sha256(content).hexdigest()


def test_file_in_non_utf8_directory_loads(tmp_path):
    directory = Directory(tmp_path / "caf\udce9")
    directory.write_bytes("file", dump_tensors(ARRAYS, FORMAT, HEADER))
    assert_same_content(*load_tensors(directory.local / "file", FORMAT))


def test_corrupt_checkpoint_is_named(tmp_path):
    save_checkpoint(Directory(tmp_path), "state", {"weights": np.ones(4)})
    (tmp_path / "state").write_bytes((tmp_path / "state").read_bytes()[:-8] + bytes(8))
    with pytest.raises(InputError, match=r"checksum\. Delete .*/state to restart"):
        load_checkpoint(Directory(tmp_path), "state")


@pytest.mark.parametrize("name", ["result.json", "model.safetensors"])
def test_step_with_corrupt_output_is_incomplete(tmp_path, name):
    directory, names = RunDirectory(tmp_path), ("result.json", "model.safetensors")
    directory.write_text("result.json", '{"accuracy": 1}')
    directory.write_bytes("model.safetensors", dump_tensors(ARRAYS, FORMAT, HEADER))
    assert directory.has_valid_outputs(*names)

    content = (tmp_path / name).read_bytes()
    for corrupt_content in (content[:-1], content[:-8] + bytes(8), b""):
        (tmp_path / name).write_bytes(corrupt_content)
        assert not directory.has_valid_outputs(*names)
    (tmp_path / name).unlink()
    assert not directory.has_valid_outputs(*names)


def build_alias_chain(template, count):
    """Return a list in which each entry refers to the previous one wherever `template` has @."""
    entries = (f"&a{i + 1} {template.replace('@', f'*a{i}')}" for i in range(count))
    return f"[&a0 {{x: 1}}, {', '.join(entries)}]"


INVALID_VALUES = {
    "deep list": "[" * 2000 + "]" * 2000,
    "deep mapping": "{a: " * 2000 + "}" * 2000,
    "deep aliases": build_alias_chain("[@]", 100),
    "exponential aliases": build_alias_chain("[@, @, @, @, @, @, @, @]", 10),
    "exponential merges": build_alias_chain("{<<: [@, @, @, @, @, @, @, @]}", 8),
    "recursive alias": "&a [*a]",
    "long integer": "9" * 5000,
    "long hexadecimal": "0x" + "f" * 5000,
    "invalid date": "2024-13-45",
    "invalid tagged scalar": "!!bool maybe",
    "unhashable key": "{[{a: 1}]: 1}",
    "python object": "!!python/name:len",
    "large file": "1 #" + " " * 200_000,
}
INVALID_SETTINGS = [
    "epochs: 1e308",
    "epochs: '1e308'",
    "epochs: .inf",
    "epochs: " + "9" * 2000,
    "classifier.rounds: 100000000000000000000",
    "classifier.learning_rate: 1e308",
    "measurer.weights: [1e308, 1e308, 1, 1, 1]",
    "measurer.weights: [" + "x, " * 1000 + "]",
]


def assert_short_error(function, *arguments, **keywords):
    with pytest.raises(InputError) as caught:
        function(*arguments, **keywords)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 800


@pytest.mark.parametrize("value", INVALID_VALUES.values(), ids=INVALID_VALUES)
def test_invalid_yaml_gives_one_short_line(tmp_path, value):
    (tmp_path / "config.yaml").write_text(f"epochs: {value}")
    assert_short_error(read_yaml, tmp_path / "config.yaml")
    assert_short_error(read_sweep_spec, tmp_path / "config.yaml")
    assert_short_error(parse_yaml_value, value)


@pytest.mark.parametrize("setting", INVALID_SETTINGS, ids=lambda setting: setting[:30])
def test_absurd_setting_gives_one_short_line(tmp_path, setting):
    (tmp_path / "config.yaml").write_text(setting)
    assert_short_error(RunContext.create, "data", config=tmp_path / "config.yaml")


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[3].glob("shared/data/ingest/yaml/*")), ids=str
)
def test_shared_yaml_sample_gives_one_short_line(path):
    assert_short_error(RunContext.create, "data", config=path)


def test_ordinary_aliases_are_allowed(tmp_path):
    (tmp_path / "config.yaml").write_text("a: &shared {x: 3e-4}\nb: {<<: *shared, y: no}")
    assert read_yaml(tmp_path / "config.yaml") == {"a": {"x": 3e-4}, "b": {"x": 3e-4, "y": "no"}}
