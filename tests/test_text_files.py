import gzip
import os

import pytest

from hvdtrain import UsageError
from hvdtrain.data.formats.text_files import read_lines, read_records, read_text

LINES = ["Grüße", "a\u2028b\x85c\x0cd\re", "", "last"]
TEXT = "\n".join(LINES)
ROWS = [["Hello, you", "pro"], ['a "b"', "con"]]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        f"{TEXT}\n".encode(),
        f"\ufeff{TEXT}\n".replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        f"\ufeff{TEXT}".encode("utf-16-be"),
        TEXT.encode("utf-32"),
        gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),  # or workers would differ on the id
    ],
)
def test_ordinary_files_read_like_clean_ones(tmp_path, content):
    (tmp_path / "a.TXT").write_bytes(content)
    assert list(read_lines(tmp_path / "a.TXT")) == LINES


@pytest.mark.parametrize(
    ("name", "content", "encoding", "text"),
    [
        ("a.gz", b"plain", "utf-8", "plain"),
        ("a.bz2", gzip.compress(b"packed", mtime=0), "utf-8", "packed"),
        ("a", b"BZh9 is a word", "utf-8", "BZh9 is a word"),
        ("a", b"+/v8 a+b", "utf-8", "+/v8 a+b"),
        ("a", "\ufeffé".encode("utf-32-be"), "cp1252", "é"),
        ("a", b"\x80", "latin1", "\x80"),
        ("a", "é".encode(), "cp1252", "Ã©"),
    ],
    ids=range(7),
)
def test_only_gzips_magic_and_a_bom_change_how_a_file_is_read(
    tmp_path, name, content, encoding, text
):
    (path := tmp_path / name).write_bytes(content)
    assert [read_text(path, encoding), *read_lines(path, encoding)] == [text, text]


def test_a_pipe_loses_none_of_its_first_bytes():
    source, sink = os.pipe()
    with open(source), open(sink, "wb", buffering=0) as writer:
        writer.write(TEXT.encode("utf-16"))
        lines = read_lines(f"/dev/fd/{source}")
        first = next(lines)
        writer.close()
        assert [first, *lines] == LINES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nGrüße".encode("cp1252"), "line 2, is not utf-8 text.*cp1252"),
        ("a\nb".encode("utf-16-le"), "line 1, has NUL"),
        (b"a\rb\r", "carriage returns"),
        (b"a" * 2**21, "over the limit"),
        (gzip.compress(b"a\n" * 999)[:-9], "damaged"),
    ],
    ids=range(5),
)
def test_other_files_get_the_cause(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        list(read_lines(tmp_path / "a"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'text,label\n"Hello, you",pro\n"a ""b""",con'),
        (
            "a.CSV",
            '\ufeffMy data;;\r\nid;Label ;TEXT\r\n1;pro;Hello, you\r\n;;\r\n2;con;"a ""b"""\r\n',
        ),
        ("a.tsv", 'text\tlabel\nHello, you\tpro\t\na "b"\tcon\n'),
        ("a.tsv", 'text\tlabel\n"Hello, you"\tpro\n"a ""b"""\tcon\n'),
        (
            "a.jsonl",
            '{"text": "Hello, you", "label": "pro"}\n\n{"label": "con", "text": "a \\"b\\""}',
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [row for _, row in read_records(tmp_path / name, ["text", "label"])] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sentence,label\na,b", "no header with the columns text, label"),
        ("text,label\na,b\nHello, you,pro", "line 3.*3 fields"),
        ("text,label\nalone", "line 2, has no 'label'"),
        ('text,label\n"open,pro\nb,con', "cannot be read"),
    ],
)
def test_doubtful_tables_are_refused_with_the_line(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        list(read_records(tmp_path / "a.csv", ["text", "label"]))
