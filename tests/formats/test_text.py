import gzip
import json
import random

import pytest

from latentpipes.errors import SampleError
from latentpipes.formats.text import decode_text, read_json
from latentpipes.storage import MemoryFile

WIDE = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


def decode(data, **options):
    return decode_text(MemoryFile("notes.txt", data), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", *WIDE])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("text", ["a café\n\n猫 🐈\n", "a", "", "кошка спит на окне\nпёс бежит"])
def test_every_encoding_and_line_ending_gives_the_same_text(text, ending, encoding):
    assert decode(text.replace("\n", ending).encode(encoding)) == text


@pytest.mark.parametrize("encoding", WIDE)
def test_wide_text_with_hardly_any_latin(encoding):
    text = "猫在窗台上睡觉而狗在院子里奔跑\n" * 5
    assert decode(text.encode(encoding)) == text


def test_windows_1252():
    assert decode("“café” – 5 €".encode("cp1252")) == "“café” – 5 €"


def test_joined_files_lose_their_marks():
    assert decode("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig") + b"\x1a") == "a\nb\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("é\nb\n".encode() + "é\n".encode("cp1252"), "line 3 is not UTF-8.*line 1.*ambiguous"),
        (b"a\n\x81\n", "line 2 cannot be read"),
        (b"\xef\xbb\xbfa\n\xe9\n", "line 2 cannot be read as UTF-8"),
        ("a\nbc".encode("utf-16")[:-1], "line 2 cannot be read as UTF-16"),
        (b"first line\nsecond\n\0third\n", "line 3 has a zero byte"),
        (b"first line\n" + bytes(501), "line 2 has a zero byte"),
        (gzip.compress(b"a"), "compressed"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(SampleError, match=f"notes.txt: .*{message}"):
        decode(data)


def test_limit():
    assert decode(b"abc", limit=3) == "abc"
    with pytest.raises(SampleError, match="limit"):
        decode(b"abcd", limit=3)


def test_json_in_any_encoding():
    assert read_json(MemoryFile("a.json", '{"é": [1]}'.encode("utf-16"))) == {"é": [1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1\n"b": 2}', "line 3 is not valid JSON"),
        ('[\n"clips\\a.mp4"]', "line 2 has a backslash.*forward slashes"),
        ('["C:\\users"]', "line 1 has a backslash"),
        ('{"a":\n[1, 2', "line 2.*cut off"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
        pytest.param("1" * 10_000, "number too long", id="long"),
        ("", "empty"),
        ("<html>", "web page"),
    ],
)
def test_json_errors(text, message):
    with pytest.raises(SampleError, match=message):
        read_json(MemoryFile("a.json", text.encode()))


def test_damage_gives_text_or_an_error():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        text = json.dumps({"a": ["é", 1.5]}, indent=1, ensure_ascii=False)
        data = bytearray(text.encode(rng.choice(["utf-8", "cp1252", *WIDE])))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read_json(MemoryFile("a.json", bytes(data[: rng.choice([None, rng.randrange(len(data))])])))
        except SampleError:
            refused += 1
    assert 1000 < refused < 2000
