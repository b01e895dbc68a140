import csv
import gzip
import io
import json
import os
import struct
import wave

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain import UsageError
from hvdtrain.data.formats.records import TABLES, read_plain, read_records
from hvdtrain.data.formats.text_files import read_lines, read_text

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
        list(read_lines(tmp_path / "a", "utf-8"))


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


def records(folder, name, text, columns=("text", "label")):
    (folder / name).write_bytes(text.encode())
    return [row for _, row in read_records(folder / name, columns)]


OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.ndjson"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, OBJECTS)),
        json.dumps(OBJECTS),
        "\ufeff" + json.dumps(OBJECTS, indent=2).replace("\n", "\r\n"),
        "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
    ],
    ids=["lines", "array", "windows", "jq"],
)
def test_json_lines_in_a_json_file_and_an_array_in_a_jsonl_give_their_rows(tmp_path, name, text):
    assert name[1:] in TABLES and records(tmp_path, name, text) == ROWS


def test_json_keeps_line_numbers_and_takes_nan_for_an_empty_cell(tmp_path):
    (tmp_path / "a.json").write_text('\n{"text": NaN}\n\n{"text": "a", "Text": "b"}\n')
    assert list(read_records(tmp_path / "a.json", ["text"])) == [(2, [None]), (4, ["a"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1, "data": [{"text": "a"}]}', "line 1, has no 'text', only version, data"),
        ('[{"text": "a"}, "b"]', "entry 2, is not a JSON object"),
        ('{"text": "a"}\n{\'text\': 1}', "line 2, is not JSON at column 2"),
        ('{"text": "cut \\ud83d"}', "line 1, has half of a Unicode character"),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_of_another_shape_is_refused_with_the_place(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        records(tmp_path, name, text, ["text"])


def wav():
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(range(64)))
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1\x15\x04\x15\0\x90PAR1", "a Parquet table"),
        ("a.bin", struct.pack("<4H", *b"abcd"), "token ids"),
        ("a.wav", wav(), "audio"),
        ("a.xlsx", b"PK\3\4\x14\0\6\0", "a binary table"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd\4X", "not with gzip"),
        ("a.npy", bytes(range(9)), "binary data"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ],
    ids=range(7),
)
def test_parquet_token_ids_or_audio_given_as_text_are_refused_for_what_they_are(
    tmp_path, name, content, message
):
    (tmp_path / name).write_bytes(content)
    for read in (read_lines, read_text):
        with pytest.raises(UsageError, match=message) as caught:
            list(read(tmp_path / name))
        assert "utf-16" not in str(caught.value).lower()


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ('{"text": "a"}', "JSON"),
        ("text;label", "a table"),
        ('<refset setid="news">', "markup"),
        ("[laughs] {sic}, text", None),
    ],
)
def test_records_that_are_read_as_plain_lines_get_a_warning(tmp_path, said, line, kind):
    (tmp_path / "a.txt").write_text(f"{line}\nmore\n")
    assert list(read_plain(tmp_path / "a.txt")) == [line, "more"]
    assert f"seems to be {kind}" in said.text if kind else not said.text


def test_a_tsv_with_a_tab_or_a_line_end_in_quotes_keeps_its_three_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"a\tb"\t0\n"c\n\nd ""e"""\t0\nf\t1\n')
    rows = [(2, ["a\tb", "0"]), (3, ['c\n\nd "e"', "0"]), (6, ["f", "1"])]
    assert list(read_records(tmp_path / "a.tsv", ["text", "label"])) == rows


def test_a_tsvs_own_quotation_marks_join_no_rows(tmp_path):
    rows = [['"Wait,', "0"], ['she said."', "1"], ['"No" it is', "0"], ['"', "1"]]
    assert records(tmp_path, "a.tsv", "\n".join(map("\t".join, [["text", "label"], *rows]))) == rows
    with pytest.raises(UsageError, match="lines 2 to 3, may be one row"):
        records(tmp_path, "a.tsv", 'text\n"Wait,\nshe said."', ["text"])


FIELDS = st.text('ab ,;"\n', min_size=1).map(lambda text: f"x{text}".strip())


@given(
    st.lists(st.tuples(FIELDS, st.sampled_from(["p", "q\tr"])), min_size=1, max_size=4),
    st.sampled_from("\t,;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("text", "label"), *rows])
    found = records(tmp_path_factory.getbasetemp(), "a.tsv", text.getvalue())
    assert found == list(map(list, rows))


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.tsv", "p\tHi, you\nq\tNo, no\np\tYes, yes\n", "first row is ['p', 'Hi, you']"),
        ("a.csv", 'p,"Hi, you"\nq,"No, no"\np,"Yes, yes"', "first row is ['p', 'Hi, you']"),
        ("a.tsv", "Label\tText\np\tHi, you\nq\tNo, no\np\tYes, yes", "taken for a header"),
        ("a.csv", '0,1\np,"Hi, you"\nq,"No, no"\np,"Yes, yes"', "taken for a header"),
    ],
)
def test_columns_by_number_need_no_header_and_give_three_rows(tmp_path, said, name, text, words):
    rows = [["Hi, you", "p"], ["No, no", "q"], ["Yes, yes", "p"]]
    assert records(tmp_path, name, text, [2, 1]) == rows and words in said.text
    with pytest.raises(UsageError, match="are numbered from 1"):
        records(tmp_path, name, text, [1, 0])
    with pytest.raises(UsageError, match="has no column 3"):
        records(tmp_path, name, text, [3])


def test_joined_tables_may_order_their_columns_differently(tmp_path, said):
    text = "From May\ntext,label\na,p\nlabel,text\nq,b\n"
    assert records(tmp_path, "a.csv", text) == [["a", "p"], ["b", "q"]]
    assert "as a title: 1 line (1)" in said.text and "line 4, is taken for a repeat" in said.text


def test_without_a_header_the_suffix_gives_the_separator_and_no_other_is_guessed(tmp_path):
    text = "Well, it rains.\nYes, it does.\n"
    assert records(tmp_path, "a.tsv", text, [1]) == [["Well, it rains."], ["Yes, it does."]]
    with pytest.raises(UsageError, match=r"has no column 2.*have 1 column"):
        records(tmp_path, "a.tsv", text, [2])
    with pytest.raises(UsageError, match="has ';' in most rows, and no header"):
        records(tmp_path, "a.csv", "p;Hi, you\nq;No, no\n", [2, 1])
    assert records(tmp_path, "a.csv", 'p,"a;b"\nq,"c;d"', [2]) == [["a;b"], ["c;d"]]


def test_a_later_json_row_without_a_key_is_itself_blamed(tmp_path):
    with pytest.raises(UsageError, match=r"line 2, has no 'label'.*Add it, or remove the row.$"):
        records(tmp_path, "a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}')


def test_a_json_array_may_be_one_line_of_any_length(tmp_path):
    assert len(records(tmp_path, "a.json", json.dumps([{"text": "a" * 2**19}] * 3), ["text"])) == 3
