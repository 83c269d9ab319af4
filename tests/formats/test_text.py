import gzip
import json
import random

import pytest

from latentpipes.errors import RecipeError, SampleError
from latentpipes.formats.text import decode_text, read_json
from latentpipes.storage import MemoryFile

MARKED = ["utf-8", "utf-16-le", "utf-16-be"]


def decode(data, **options):
    return decode_text(MemoryFile("notes.txt", data), **options)


@pytest.mark.parametrize("encoding", MARKED)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("text", ["a café\n\n猫 🐈\n", "a", "", "кошка спит на окне\nпёс бежит", "猫在窗台上"])
def test_every_encoding_and_line_ending_gives_the_same_text(text, ending, encoding):
    saved = text.replace("\n", ending)
    assert decode(f"\ufeff{saved}".encode(encoding)) == text
    assert decode(saved.encode(encoding), encoding=encoding) == text


def test_valid_utf8_is_utf8_whatever_it_says():
    rng = random.Random(0)
    texts = ["", "$5", "★\n", "° ...", "Ã©", "+/v8-", "# coding: cp1252\né", "\x1b[0m\x7f", "a" * 11_000_000 + "é"]
    for _ in range(2000):
        top = rng.choice([0x7F, 0xFF, 0x7FF, 0xD7FF, 0x10FFFF])
        codes = [rng.randint(0x20, top) for _ in range(rng.choice([1, 2, 3, 8, 100]))]
        texts.append("".join(chr(code) for code in codes if not 0xD800 <= code < 0xE000 and code != 0xFEFF))
    assert [text for text in texts if decode(text.encode()) != text] == []


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "“café” – 5 €"), ("cp1251", "кошка"), ("gbk", "睡觉"), ("utf-32", "a cat"), ("utf-16-le", "a cat")],
)
def test_any_other_encoding_must_be_named(encoding, text):
    with pytest.raises(SampleError, match=r"notes.txt: line 1 .*`encoding=`"):
        decode(text.encode(encoding))
    assert decode(text.encode(encoding), encoding=encoding) == text


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "кошка"), ("Shift-JIS", "ねこ"), ("cp1252", "Ã©")])
def test_a_named_encoding_is_used_without_a_warning(encoding, text, recwarn):
    assert decode(text.encode(encoding), encoding=encoding) == text
    assert not recwarn
    assert read_json(MemoryFile("a.json", f'["{text}"]'.encode(encoding)), encoding) == [text]


@pytest.mark.parametrize("data", [b"", b"a"])
@pytest.mark.parametrize("encoding", ["cp9999", "", "base64", "undefined"])
def test_an_unknown_encoding_is_the_recipe_s_fault(encoding, data):
    with pytest.raises(RecipeError, match="no text encoding"):
        decode(data, encoding=encoding)


def test_a_file_that_is_not_in_the_named_encoding():
    with pytest.raises(SampleError, match=r"notes.txt: line 2 is not valid utf-8"):
        decode(b"a\n\xe9\n", encoding="utf-8")


def test_joined_files_lose_their_marks():
    assert decode("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig") + b"\x1a") == "a\nb\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("é\nb\n".encode() + "é\n".encode("cp1252"), "line 3 is not valid utf-8"),
        (b"a\n\x81\n", "line 2 is not valid.*`encoding=`"),
        (b"\xef\xbb\xbfa\n\xe9\n", "line 2 is not valid utf-8"),
        ("a\nbc".encode("utf-16")[:-1], "line 2 is not valid utf-16"),
        ("a\nbc".encode("utf-16-le"), "zero byte.*`encoding=`"),
        (b"first line\nsecond\n\0third\n", "line 3 has a zero byte"),
        (b"first line\n" + bytes(501), "line 2 has a zero byte"),
        (gzip.compress(b"a"), "compressed"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_not_text_raises(data, message):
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
        data = bytearray(text.encode(rng.choice(["utf-8", "cp1252", "utf-16", "utf-32"])))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read_json(MemoryFile("a.json", bytes(data[: rng.choice([None, rng.randrange(len(data))])])))
        except SampleError:
            refused += 1
    assert 1000 < refused < 2000
