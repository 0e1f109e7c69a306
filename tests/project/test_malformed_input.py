"""Malformed input to our own parsers raises our error, with bounded work and memory."""

import copy
import json
import struct
import sys
import tracemalloc
import zlib
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from helpers import ROOT, snapshot
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from vkcompute import CheckpointError, Parameter, ShaderError, optim
from vkcompute._vulkan.shaders import shipped
from vkcompute._vulkan.shaders.reflection import reflect

FIXTURE = ROOT / "tests/fixtures/format-1.safetensors"


@contextmanager
def capped(calls=200_000, memory=16 * 2**20):
    """Time is capped as a count of calls, which no busy machine can change."""

    def count(frame, event, argument):
        nonlocal calls
        calls -= 1
        assert calls > 0, "too much work"

    tracemalloc.start()
    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < memory


WORDS = st.integers(0, 400) | st.sampled_from([2**16, 2**31, 2**32 - 1]) | st.integers(0, 2**32 - 1)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 900), WORDS), min_size=1, max_size=30))
def test_changed_spirv(changes):
    code = bytearray(shipped("norm-finish").code)
    for position, word in changes:
        struct.pack_into("<I", code, 4 * position, word)
    with capped(), suppress(ShaderError):
        assert len(reflect(bytes(code), "fuzzed").local_size) == 3


@given(st.integers(0, len(shipped("sgd").code) - 1), st.binary(max_size=3))
def test_truncated_spirv(length, noise):
    with capped(), pytest.raises(ShaderError):
        reflect(shipped("sgd").code[: max(length - 3, 0)] + noise, "cut")


def test_deeply_nested_spirv_types():
    header = struct.pack("<5I", 0x07230203, 0x10000, 0, 2**32 - 1, 0)
    arrays = (struct.pack("<4I", 4 << 16 | 28, i + 1, i, 0) for i in range(1, 5000))
    with capped(), pytest.raises(ShaderError, match="too large"):
        reflect(header + b"".join(arrays), "nested")


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 0.5, 2**64, 10**400, float("nan"), float("inf")])
    | st.sampled_from(["", "inf", "own", "join", "cosine", "w", "mask", "exp_avg"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["schedule", "start", "params", "lr", "id"]), inner, max_size=3
        )
    ),
    max_leaves=4,
)


def places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def mutate(document, data):
    for _ in range(data.draw(st.integers(1, 2))):
        node, key = data.draw(st.sampled_from(list(places(document)) or [({"": 0}, "")]))
        if data.draw(st.integers(0, 4)):
            node[key] = data.draw(JSON)
        else:
            del node[key]
    return document


def write_with_valid_checksum(path, text):
    tensors, checksum = load_file(FIXTURE), zlib.crc32(text.encode())
    for name in sorted(tensors.keys() - {"checksum"}):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    metadata = {"format": "vkcompute.optimizer", "format_version": "1", "state": text}
    save_file(tensors | {"checksum": np.array([checksum], np.uint32)}, path, metadata)


def fitting_optimizer():
    w, b = Parameter(np.zeros((2, 2), "f4")), Parameter(np.zeros(1, "f4"))
    optimizer = optim.NAdam([{"params": {"w": w}}, {"params": {"b": b}}], device="cpu")
    optimizer.step(gradients=[np.ones((2, 2)), [1]])
    return optimizer


def assert_refused_whole_or_usable(load):
    optimizer = fitting_optimizer()
    before = snapshot(optimizer), optimizer.get_config()
    try:
        with capped():
            load(optimizer)
    except CheckpointError:
        assert (snapshot(optimizer), optimizer.get_config()) == before
    else:
        with capped(), suppress(ValueError):  # A schedule may give a value that is out of range.
            optimizer.step(gradients=[np.ones((2, 2)), [1]])


@pytest.mark.slow
@settings(max_examples=300)
@given(st.data())
def test_changed_checkpoint_metadata(tmp_path, data):
    with safe_open(FIXTURE, "numpy") as file:
        document = json.loads(file.metadata()["state"])
    write_with_valid_checksum(tmp_path / "fuzzed", json.dumps(mutate(document, data)))
    assert_refused_whole_or_usable(lambda optimizer: optimizer.load(tmp_path / "fuzzed"))


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data())
def test_changed_state_dicts(data):
    source = fitting_optimizer()
    source.load(FIXTURE)
    state = mutate(copy.deepcopy(source.state_dict()), data)
    assert_refused_whole_or_usable(lambda optimizer: optimizer.load_state_dict(state))


@pytest.mark.parametrize("text", ["", "[]", "null", "{", "[" * 100_000, "1" * 100_000], ids=len)
def test_metadata_that_is_no_document(tmp_path, text):
    write_with_valid_checksum(tmp_path / "odd", text)
    with capped(), pytest.raises(CheckpointError):
        fitting_optimizer().load(tmp_path / "odd")
