"""The reader and writer, with the `gguf` package as the oracle."""

import io
import struct

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as T
from hypothesis import given
from hypothesis import strategies as st

from endmark.errors import ModelError
from endmark.formats.gguf.header import Tensor
from endmark.formats.gguf.metadata import Patch
from endmark.formats.gguf.reader import read_header
from endmark.formats.gguf.strings import read_strings
from endmark.formats.gguf.values import ValueType, uint32
from endmark.formats.gguf.writer import encode_header
from support.headers import finish, never_stops, read_tensors, read_values

SCALARS = {
    **{T[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{T[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{T[f"FLOAT{bits}"]: st.floats(width=bits, allow_nan=False) for bits in (32, 64)},
    T.BOOL: st.booleans(),
    T.STRING: st.text(min_size=1, max_size=40),
}
VALUES = st.one_of(
    *(st.tuples(values, st.just(kind)) for kind, values in SCALARS.items()),
    *(st.tuples(st.lists(v, min_size=1, max_size=30), st.just(T.ARRAY), st.just(k)) for k, v in SCALARS.items()),
)
FILES = st.fixed_dictionaries(
    {
        "values": st.dictionaries(st.from_regex(r"x\.[a-zé]{1,9}", fullmatch=True), VALUES, max_size=8),
        "shapes": st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), max_size=3),
        "endian": st.sampled_from(gguf.GGUFEndian),
        "version": st.sampled_from([2, 3]),
        "alignment": st.sampled_from([None, 8, 64, 4096]),
    }
)


def write(path, values, shapes, endian, version, alignment):
    writer = gguf.GGUFWriter(path, "test", endianess=endian)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, typed in values.items():
        writer.add_key_value(key, *typed)
    for number, shape in enumerate(shapes):
        writer.add_tensor(f"t{number}", np.random.default_rng(number).random(shape, dtype=np.float32))
    finish(writer)
    data = bytearray(path.read_bytes())
    data[4:8] = version.to_bytes(4, endian.name.lower())
    path.write_bytes(data)
    return bytes(data)


def parse(data):
    return read_header(io.BytesIO(data), len(data), "model.gguf")


def plain(value):
    if value.item_type is None:
        return [value.type], value.data
    return [value.type, value.item_type], [item.decode() if isinstance(item, bytes) else item for item in value.data]


@given(FILES)
def test_reads_what_gguf_reads(tmp_path_factory, file):
    path = tmp_path_factory.mktemp("read") / "model.gguf"
    header = parse(write(path, **file))
    oracle = gguf.GGUFReader(path)
    assert {key: plain(field.value) for key, field in header.fields.items()} == read_values(path)
    assert [(t.name, list(t.shape), header.data_start + t.offset, t.size) for t in header.tensors] == [
        (t.name, list(t.shape), t.data_offset, t.n_bytes) for t in oracle.tensors
    ]
    assert header.version == file["version"]


@given(FILES, st.data())
def test_edits_change_only_what_they_name(tmp_path_factory, file, data):
    folder = tmp_path_factory.mktemp("edit")
    original = write(folder / "old.gguf", **file)
    header = parse(original)
    assert b"".join(encode_header(header, [])) + original[header.data_start :] == original

    removed = data.draw(st.sets(st.sampled_from(sorted(file["values"]) or ["x.none"])))
    copies = [Patch(f"copy.{key}", field.value, "") for key, field in header.fields.items()]
    edits = [*copies, *(Patch(key, None, "") for key in removed), Patch("new", uint32(7), "")]
    (folder / "new.gguf").write_bytes(b"".join(encode_header(header, edits)) + original[header.data_start :])

    old = read_values(folder / "old.gguf")
    kept = {key: value for key, value in old.items() if key not in removed}
    added = {f"copy.{key}": value for key, value in old.items()} | {"new": ([T.UINT32], 7)}
    assert read_values(folder / "new.gguf") == kept | added
    assert read_tensors(folder / "new.gguf") == read_tensors(folder / "old.gguf")


def test_reads_no_byte_past_the_tensor_table(tmp_path):
    data = never_stops().write(tmp_path / "model.gguf").read_bytes()
    stream = io.BytesIO(data)
    header = read_header(stream, len(data), "model.gguf")
    assert stream.tell() == header.table_end <= header.data_start < len(data)


def test_a_file_truncated_at_any_point_is_refused(tmp_path):
    data = never_stops().write(tmp_path / "model.gguf").read_bytes()
    for length in [*range(1, len(data), 7), len(data) - 1]:
        with pytest.raises(ModelError, match="truncated"):
            parse(data[:length])


def test_damaged_bytes_give_only_our_error(tmp_path):
    original = never_stops().write(tmp_path / "model.gguf").read_bytes()
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(1500):
        data = bytearray(original)
        data[random.integers(len(data))] = random.choice([0, 9, 127, 255])
        try:
            parse(bytes(data))
        except ModelError:
            refused += 1
    assert 0 < refused < 1500


def file_of(*fields, tensors=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, len(fields)) + b"".join(fields)


def field(key, kind, value):
    return struct.pack("<Q", len(key)) + key + struct.pack("<I", kind) + value


def test_nested_arrays_and_text_that_is_not_utf8_survive():
    nested = field(b"n", 9, struct.pack("<IQ", 9, 2) + struct.pack("<IQBB", 0, 2, 4, 5) + struct.pack("<IQ", 8, 0))
    data = file_of(nested, field(b"\xff", 8, struct.pack("<Q", 1) + b"\xfe"))
    header = parse(data)
    assert [list(item.data) for item in header.fields["n"].value.data] == [[4, 5], []]
    assert header.fields["n"].value.item_type is ValueType.ARRAY
    assert b"".join(encode_header(header, [])) == data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html></html>", "not a GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**62), "impossible count"),
        (file_of(tensors=2**40), "impossible count"),
        (file_of(field(b"k", 9, struct.pack("<IQ", 8, 2**60))), "impossible count"),
        (file_of(field(b"k", 9, struct.pack("<IQQQ", 8, 2, 2**64 - 1, 0))), "past the end"),
        (file_of(field(b"k", 8, struct.pack("<Q", 2**63))), "past the end"),
        (file_of(field(b"k", 13, b"\0")), "unknown value type 13"),
        (file_of(field(b"k", 0, b"\0"), field(b"k", 0, b"\0")), "twice"),
        (file_of(field(b"general.alignment", 4, struct.pack("<I", 0))), "power of two"),
        (file_of(field(b"k", 9, struct.pack("<IQ", 9, 1) * 2000)), "nests"),
    ],
    ids=range(13),
)
def test_unusable_files_name_their_cause(data, cause):
    with pytest.raises(ModelError, match=cause):
        parse(data)


def test_limits_are_enforced_before_anything_is_read():
    data = file_of(field(b"k", 9, struct.pack("<IQ", 8, 2**24)))
    with pytest.raises(ModelError, match="past the limit of 8,388,608"):
        read_header(io.BytesIO(data), 2**40, "model.gguf")
    data = file_of(field(b"k", 8, struct.pack("<Q", 2**30)))
    with pytest.raises(ModelError, match="limit of 512 MiB"):
        read_header(io.BytesIO(data), 2**40, "model.gguf")


def test_tensor_sizes_match_gguf():
    # Q8_1 is never stored, and some releases of gguf give it a size that ggml no longer uses.
    for kind, (values, size) in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":
            assert Tensor("t", (values * 2, 3), kind, 0).size in (size * 6, None if kind > 43 else -1), kind.name


@given(st.lists(st.sampled_from([0, 1, 7, 8, 9, 255, 256, 257]), min_size=1, max_size=40), st.sampled_from("<>"))
def test_tokens_of_any_length_are_split_and_nothing_after_them_is_read(lengths, order):
    # Zeros, so that a token's bytes could pass for a length.
    tokens = [bytes(length) for length in lengths]
    stream = io.BytesIO(b"".join(struct.pack(order + "Q", len(token)) + token for token in tokens) + bytes(16))
    assert read_strings(stream.read, len(tokens), order, split=True).items == tokens
    assert stream.read() == bytes(16)
