import pickle
import zlib

import pytest
import zstandard
from helpers import FAMILIES
from hypothesis import given
from hypothesis import strategies as st

from rl_utils.codecs import Codec
from rl_utils.errors import UserError

RUNS = st.lists(st.tuples(st.integers(0, 255), st.sampled_from([1, 2, 254, 255, 256, 510, 700]))).map(
    lambda runs: b"".join(bytes([value]) * length for value, length in runs)
)


@pytest.mark.parametrize("name", [*FAMILIES, "zstd22", "zstd-100", "gzip0", "lz4-block/-8", "lz4-block/0", "lz4-frame"])
@given(data=st.binary() | RUNS)
def test_round_trip(name, data):
    codec = Codec(name)
    assert codec.decompress(codec.compress(data), len(data)) == data


@pytest.mark.parametrize(
    ("name", "family", "level"),
    [
        ("zstd-3", "zstd", -3),
        ("zstd3", "zstd", 3),
        ("ZSTD/-3", "zstd", -3),
        ("zstd", "zstd", 3),
        ("gzip/9", "gzip", 9),
        ("igzip0", "igzip", 0),
        ("lz4-frame/5", "lz4-frame", 5),
        ("lz4-block-4", "lz4-block", -4),
    ],
)
def test_names(name, family, level):
    codec = pickle.loads(pickle.dumps(Codec(name)))
    assert (codec.family, codec.level) == (family, level)


def test_the_level_reaches_the_library():
    data = bytes(i * i % 251 % 7 for i in range(5000))
    assert Codec("zstd-3").compress(data) == zstandard.compress(data, -3) != Codec("zstd3").compress(data)
    assert Codec("gzip1").compress(data) == zlib.compress(data, 1)


@pytest.mark.parametrize("name", ["zip", "", "zstd23", "zstd-101", "gzip-1", "igzip4", "lz4-block/17", "rle3", "none1"])
def test_bad_names_list_the_choices(name):
    with pytest.raises(UserError, match=r"choose from auto, tiles, residuals, none, delta, zstd \(-100\.\.22\)"):
        Codec(name)


@given(data=RUNS)
def test_run_length_codecs_share_one_format(data):
    assert Codec("rle").compress(data) == Codec("rle-jit").compress(data) == Codec("rle-old").compress(data)


def test_run_length_format():
    assert Codec("rle").compress(b"a" * 256 + b"b") == b"aab\xff\x01\x01"


@pytest.mark.parametrize("name", FAMILIES[2:])
def test_data_cannot_grow_past_the_limit(name):
    with pytest.raises(ValueError, match="damaged"):
        Codec(name).decompress(Codec(name).compress(bytes(100_000)), limit=1000)
