"""Chats, preferences and text, as the language recipes read them."""

import gzip
import json
import pickle
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny_chats as tiny
from tiny_chats import says

from hvdtrain import UsageError
from hvdtrain.recipes.language import Chat, Preferences, Tokens, corpus, tokenizing
from hvdtrain.recipes.language.batches import ids_of

pytestmark = pytest.mark.usefixtures("cache")

HI, ICE, SUN, FOG = (
    says("user", "day"),
    says("assistant", "ice"),
    says("user", "sun"),
    says("assistant", "fog"),
)
ONE = "<turn>user\nday<end>\n<turn>assistant\n[ice<end>\n]"
SECOND = "<turn>user\nsun<end>\n<turn>assistant\n[fog<end>\n]"
UNTRAINED = ONE.replace("[", "").replace("]", "")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return str(folder), tiny.save_tokenizer(folder)


def read(kind, path, model, **options):
    (data := kind(path, model[0], **options)).prepare()
    return [tiny.marked(model[1], each) for n in range(len(data)) for each in data[n].sequences]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [HI, ICE, SUN, FOG], "id": 7}, ONE + SECOND),
        ({"messages": [HI, {**ICE, "weight": 0}, SUN, FOG]}, UNTRAINED + SECOND),
        ({"Messages": json.dumps([HI, says("Assistant", [{"type": "text", "text": "ice"}])])}, ONE),
        (
            {"conversations": [{"from": "human", "value": "day"}, {"from": "gpt", "value": "ice"}]},
            ONE,
        ),
        ({"prompt": [HI, ICE, SUN], "completion": [FOG]}, UNTRAINED + SECOND),
        ({"prompt": "day", "completion": [ICE], "messages": None}, ONE),
        ({"prompt": "day", "messages": [HI, ICE]}, ONE),
        ({"prompt": "calm day:", "completion": " ice"}, "calm day:[ ice</s>]"),
        ({"prompt": "calm ", "completion": "day</s>"}, "calm[ day</s>]"),
        ({"prompt": "1+1=", "completion": 2}, "1+1=[2</s>]"),
        ({"system": "dry", "messages": [HI, ICE]}, "<turn>system\ndry<end>\n" + ONE),
        ({"text": "calm day"}, "[calm day</s>]"),
        (
            {
                "input_ids": [3, 4, 2, 1],
                "labels": [-100, 4, 2, -100],
                "attention_mask": [1, 1, 1, 0],
            },
            "<turn>[<end></s>]",
        ),
    ],
)
def test_each_form_trains_on_the_answers_alone(tmp_path, model, row, expected):
    assert read(Chat, tiny.write(tmp_path / "a.jsonl", [row]), model) == [expected]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": [HI], "chosen": [ICE], "rejected": [FOG]}, None),
        ({"chosen": [HI, ICE], "rejected": [HI, FOG]}, None),
        ({"prompt": "day", "chosen": [HI, ICE], "rejected": [HI, FOG]}, None),
        ({"prompt": [HI], "chosen": [HI, ICE], "rejected": [HI, FOG]}, None),
        ({"chosen": json.dumps([HI, ICE]), "rejected": json.dumps([HI, FOG])}, None),
        ({"prompt": [HI], "chosen": "ice", "rejected": "fog"}, None),
        ({"prompt": "calm", "chosen": " ice", "rejected": " fog"}, "calm[ ice</s>]"),
        ({"chosen": "calm ice", "rejected": "calm fog"}, "calm[ ice</s>]"),
    ],
)
def test_each_form_of_preference_gives_two_answers_to_one_prompt(tmp_path, model, row, expected):
    found = read(Preferences, tiny.write(tmp_path / "a.jsonl", [row]), model)
    assert found == [expected or ONE, (expected or ONE).replace("ice", "fog")]


LOOP = "{% for m in messages %}"
THINKS = "{% if loop.last and m.role == 'assistant' %}think {% endif %}"
MARKS = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
MARKS += "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            tiny.TEMPLATE.replace("{{ m.content }}", THINKS + "{{ m.content }}").replace(
                "}}\n{%", "}}{{ '\n' }}{%"
            ),
            ONE + SECOND.replace("[", "[think "),
        ),
        (
            tiny.TEMPLATE.replace("{% endif %}", "{% else %}</s>{% endif %}"),
            ONE + SECOND[:-1] + "</s>]",
        ),
        (
            LOOP
            + "{% if m.role == 'user' %}<turn>{{ 'dry:' * (loop.revindex < 3) }}"
            + "{{ m.content }}:{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
            "<turn>day:[ice<end>]<turn>dry:sun:[fog<end>]",
        ),
        (
            LOOP + "<turn>" + MARKS + "{% endfor %}",
            "<turn>day<end><turn>[ice<end>]<turn>sun<end><turn>[fog<end>]",
        ),
        ("{{ strftime_now('%Y') }}" + tiny.TEMPLATE, "2025" + ONE + SECOND),
    ],
    ids=["only the last turn thinks", "a final end", "moves a preamble", "marks answers", "dated"],
)
def test_answers_are_found_however_the_template_rewrites_the_chat(
    tmp_path, model, template, expected
):
    (file := tmp_path / "own.jinja").write_text(template)
    path = tiny.write(tmp_path / "a.jsonl", [{"messages": [HI, ICE, SUN, FOG]}])
    assert read(Chat, path, model, template=str(file)) == [expected]


def test_tools_and_their_calls_go_to_the_template(tmp_path, model):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}<end>"
    (file := tmp_path / "own.jinja").write_text(
        "{{ tools[0].name }}{{ mood }}" + tiny.TEMPLATE.replace("<end>", calls)
    )
    call = says("assistant", None, tool_calls=[{"function": {"name": "wind"}}])
    row = {"messages": [HI, call, says("tool", "dry"), FOG], "tools": '[{"name": "wind"}]'}
    path = tiny.write(tmp_path / "a.jsonl", [{**row, "chat_template_kwargs": {"mood": "!"}}])
    (found,) = read(Chat, path, model, template=str(file))
    assert found == "wind!" + ONE.replace("ice", "wind()") + SECOND.replace(
        "user\nsun", "tool\ndry"
    )
    with pytest.raises(UsageError, match=r"a.jsonl:1 has a tool call \(message 2\) that cannot"):
        read(Chat, path, model)


def test_a_calls_arguments_reach_the_template_as_they_were_however_they_are_stored(tmp_path, model):
    calls = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<end>"
    (file := tmp_path / "own.jinja").write_text(tiny.TEMPLATE.replace("<end>", calls))
    function = {"name": "wind", "arguments": {"at": None}}
    chats = [
        [HI, says("assistant", "", tool_calls=[{"function": each}])]
        for each in (function, {**function, "arguments": '{"at": null}'})
    ]
    texts = pyarrow.array(map(json.dumps, chats[0]), pyarrow.json_())
    column = pyarrow.ListArray.from_arrays([0, 2], texts)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), tmp_path / "a.parquet")
    paths = [
        tiny.write(tmp_path / "a.jsonl", ({"messages": each} for each in chats)),
        f"{tmp_path}/a.parquet",
    ]
    assert (
        read(Chat, paths, model, template=str(file))
        == [ONE.replace("ice", json.dumps(function))] * 3
    )


def test_every_kind_of_file_gives_the_same_examples(tmp_path, model):
    rows = [{"messages": tiny.chat(n)} for n in range(5)]
    rows[1]["messages"][0]["name"] = "Ann"  # so that Arrow gives all the others a null
    expected = read(Chat, tiny.write(tmp_path / "a.jsonl", rows), model)
    (tmp_path / "b.json").write_text(json.dumps(rows, indent=1), encoding="utf-16")
    (tmp_path / "c.json.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(rows), tmp_path / "d.parquet", 2)
    (saved := tmp_path / "saved").mkdir()
    for number, part in enumerate((table[:2], table[2:])):
        with pyarrow.ipc.new_stream(
            saved / f"data-0000{number}-of-00002.arrow", table.schema
        ) as file:
            file.write_table(part)
    listed = [{"filename": file.name} for file in sorted(saved.iterdir())]
    for name in ("state.json", "dataset_info.json", "cache-1.arrow", "data-00000-of-00001.arrow"):
        (saved / name).write_text(json.dumps({"_data_files": listed}))
    for name in ("b.json", "c.json.gz", "d.parquet", "saved"):
        assert read(Chat, str(tmp_path / name), model) == expected and len(expected) == 5
    (tmp_path / "e.csv").write_text('Prompt;Completion\r\n"calm;";day\r\n')
    assert read(Chat, str(tmp_path / "e.csv"), model) == ["calm;[day</s>]"]


def test_the_first_screen_marks_an_example_and_counts_what_is_cut_at_every_start(
    tmp_path, model, said
):
    long = says("user", "rain " * 30)
    chats = [[HI, ICE], [HI, ICE, long, FOG], [long, ICE], [HI], [HI], [HI], [HI]]
    path = tiny.write(tmp_path / "a.jsonl", [{"messages": each} for each in chats])
    for is_first in (True, False):
        said.clear()
        assert len(read(Chat, path, model, max_length=20)) == 2
        assert ("Tokenizing" in said.text) == is_first
        assert r"<turn>assistant\n[[ice<end>\n]]" in said.text
        assert f"1 example cut to max_length=20: {path}:2." in said.text
        assert (
            f"1 example left out, since the prompt alone fills max_length=20: {path}:3."
            in said.text
        )
        assert f"4 examples left out, for want of an answer to train on: {path}:4" in said.text


@pytest.mark.parametrize("kind", [Chat, Tokens])
def test_an_empty_file_among_others_is_named(tmp_path, model, said, kind):
    files = [tiny.write(tmp_path / "a.jsonl", [{"text": "rain ice"}]), tmp_path / "b.jsonl"]
    files[1].touch()
    assert len(read(kind, list(map(str, files)), model)) == 1
    assert f"Nothing to train on or score is in {files[1]}." in said.text


@pytest.mark.parametrize(
    ("kind", "row", "phrase"),
    [
        (Chat, {"question": "a", "answer": "b"}, "has question, answer, but needs messages"),
        (Chat, {"chosen": "a", "rejected": "b"}, "use experiment=dpo"),
        (Chat, {"messages": [HI, says("asistant", "a")]}, "role is 'asistant'"),
        (Chat, {"messages": [HI, {"role": "assistant", "text": "a"}]}, "with no content"),
        (Chat, {"messages": ["a", "b"]}, "a list of objects"),
        (Chat, {"messages": [says("user", [{"type": "image"}]), ICE]}, "such as an image"),
        (Chat, {"messages": [HI, says("assistant", "\ud83d")]}, "half of a character"),
        (
            Chat,
            {"messages": [HI, ICE], "chat_template_kwargs": {"chat_template": "x"}},
            "own variables",
        ),
        (Chat, {"input_ids": [3, 4], "labels": [4, 2]}, "Do not shift"),
        (Chat, {"input_ids": [3, 99999]}, "has the token 99999"),
        (Preferences, {"question": "a", "chosen": "so b", "rejected": "so c"}, "has no prompt"),
        (Preferences, {"chosen": [ICE], "rejected": [FOG]}, "has no prompt"),
        (Chat, {"prompt": str([HI]), "completion": str([ICE])}, "not JSON in"),
        (Chat, {"system": "a", "prompt": "b", "completion": "c"}, "beside plain text"),
        (Preferences, {"messages": [HI, ICE]}, "needs chosen and rejected"),
        (Tokens, {"messages": [HI, ICE]}, "for chats use data=chat"),
    ],
)
def test_a_wrong_row_is_refused_with_its_line(tmp_path, model, kind, row, phrase):
    good = {"text": "a", **(tiny.pair(0) if kind is Preferences else {})}
    with pytest.raises(UsageError, match=rf"a.jsonl:2 .*{phrase}"):
        read(kind, tiny.write(tmp_path / "a.jsonl", [good, row]), model)


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "different splits"),
        (["dataset_dict.json"], "holds several splits"),
        (["a.parquet"], "cannot be read as Parquet"),
        (["a.xlsx"], "No shard is at"),
    ],
)
def test_a_wrong_folder_is_refused(tmp_path, model, files, phrase):
    (folder := tmp_path / "data").mkdir()
    for name in files:
        (folder / name).write_text('{"text": "a"}')
    with pytest.raises(UsageError, match=phrase):
        read(Chat, str(folder), model)


def test_chats_need_a_template_which_another_model_may_lend(tmp_path, model):
    base = str(tmp_path), tiny.save_tokenizer(tmp_path, template=None)
    path = tiny.write(tmp_path / "a.jsonl", [{"messages": [HI, ICE]}])
    with pytest.raises(UsageError, match="has no chat template"):
        read(Chat, path, base)
    assert read(Chat, path, base, template=model[0]) == [ONE]
    assert Chat(path, base[0], template=model[0]).metadata()["chat"]["stop"] == 4


def targets(data):
    """Return the trained tokens of all examples, in order."""
    sequences = (each[1:] for n in range(len(data)) for each in data[n].sequences)
    return [token for each in sequences for token in ids_of(each[each < 0]).tolist()]


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("length", [2, 5, 7, 99])
def test_each_token_of_a_text_is_trained_once_and_sees_only_its_document(tmp_path, starts, length):
    tokenizer = tiny.save_tokenizer(tmp_path, starts=starts)
    lines = [" ".join(tiny.WORDS[:n]) for n in (3, 1, 9, 2)]
    (file := tmp_path / "a.txt").write_text("\r\n\r\n".join(lines))
    data = Tokens(str(file), str(tmp_path), length)
    assert targets(data) == [t for line in lines for t in [*tokenizer(line).input_ids, 2]][1:]
    for number in range(len(data)):
        sequences = data[number].sequences
        assert (
            sum(len(each) - 1 for each in sequences)
            == np.broadcast_to(data.sizes, len(data))[number]
        )
        assert all((0 if starts else 2) not in ids_of(each)[1:-1] for each in sequences)
    assert targets(pickle.loads(pickle.dumps(data))) == targets(data)


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ("paragraphs", "calm day\nice\n  fog</s>sun</s>"),
        ("files", "calm day\nice\n  fog\n\n\nsun</s>"),
    ],
)
@pytest.mark.parametrize("piece", [1, 99])
def test_a_document_may_be_a_paragraph_or_a_file(
    tmp_path, model, monkeypatch, documents, expected, piece
):
    monkeypatch.setattr(corpus, "_PIECE", piece)
    (file := tmp_path / "a.txt").write_text("calm day\nice\n  fog\n\n\nsun\n")
    data = Tokens(str(file), model[0], documents=documents, pack=False)
    assert model[1].decode(ids_of(data[0].sequences[0]).tolist()) == expected


def test_worker_processes_give_the_same_tokens(tmp_path, model, monkeypatch):
    path = tiny.write(tmp_path / "a.jsonl", [{"text": tiny.WORDS[n % 12] * 9} for n in range(300)])
    alone = Tokens(path, model[0], 16)
    expected = alone.fingerprint(), targets(alone)
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(tokenizing.os, "sched_getaffinity", lambda _: {0, 1})
    for name, value in (("_WORTH_WORKERS", 8), ("_BATCH_ROWS", 7)):
        monkeypatch.setattr(tokenizing, name, value)
    (data := Tokens(path, model[0], 16))._encoder.tokenizer = None  # so only a worker has one
    data.prepare()
    assert (data.fingerprint(), targets(data)) == expected


IDS = np.arange(5, 105)
HEADER = np.array([20240520, 1, len(IDS), *[0] * 253], np.int32).tobytes()


@pytest.mark.parametrize("kind", [Chat, Tokens])
def test_remote_text_is_tokenized_again_when_it_has_left_the_cache(tmp_path, model, cache, kind):
    (folder := tmp_path / "data").mkdir()
    for number in range(3):
        table = pyarrow.table({"text": [" ".join(tiny.WORDS[number:n]) for n in range(4, 9)]})
        pyarrow.parquet.write_table(table, folder / f"{number}.parquet")
    if kind is Tokens:
        (folder / "3.bin").write_bytes(HEADER + IDS.astype(np.uint16).tobytes())
    local, remote = (kind(f"{prefix}{folder}", model[0], 16) for prefix in ("", "file://"))
    assert remote.fingerprint() == local.fingerprint()
    shutil.rmtree(cache / "remote")
    assert targets(pickle.loads(pickle.dumps(remote))) == targets(local)
    (folder / "0.parquet").write_text("damaged")
    with pytest.raises(UsageError, match=f"^file://{folder}/0.parquet cannot be read"):
        len(kind(f"file://{folder}", model[0], 16))


def test_end_tokens_part_a_flat_files_documents_though_the_tokenizer_adds_a_start(tmp_path):
    tiny.save_tokenizer(tmp_path, starts=True)
    np.save(tmp_path / "a.npy", [7, 8, 2, 9, 2, 0, 5, 6])
    found = Tokens(f"{tmp_path}/a.npy", str(tmp_path))[0].sequences
    assert [ids_of(each[:-1]).tolist() for each in found] == [[7, 8], [2, 9, 2], [0, 5]]


def test_flat_files_of_each_kind_give_their_tokens(tmp_path, model):
    (tmp_path / "nano.bin").write_bytes(IDS.astype(np.uint16).tobytes())
    (tmp_path / "llmc.bin").write_bytes(HEADER + IDS.astype(np.uint16).tobytes())
    (tmp_path / "wide.bin").write_bytes(IDS.astype(np.int32).tobytes())
    np.save(tmp_path / "array.npy", IDS)
    for name in ("nano.bin", "llmc.bin", "wide.bin", "array.npy"):
        data = Tokens(str(tmp_path / name), model[0], 16, dtype="int32" if "wide" in name else None)
        assert targets(data) == IDS[1:].tolist() and data.sizes == 16


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (IDS.astype(np.uint32).tobytes(), "data.train.dtype=uint32"),
        (IDS.astype(np.int64).tobytes(), "data.train.dtype=int64"),
        (IDS.astype(np.uint16).tobytes()[:-1], "no whole number"),
        (HEADER + IDS[1:].astype(np.uint16).tobytes(), "lacks some of its 100 tokens"),
        (np.append(np.full(40_000, 9), 999).astype(np.uint16).tobytes(), "@39.* has the token 999"),
    ],
    ids=range(5),
)
def test_a_wrong_token_file_is_refused(tmp_path, model, content, phrase):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(UsageError, match=phrase):
        targets(Tokens(str(tmp_path / "a.bin"), model[0]))
