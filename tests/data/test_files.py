"""The same documents give the same batches, whatever holds them."""

import csv
import gzip
import io
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from packtrain import InputError
from packtrain.data.documents.readers import json_text
from packtrain.data.documents.records import MAX_RECORD
from tests.support.prepared_data import epoch, texts

DOCUMENTS = ['Größe, "quoted"; 東京', "007", "1.50", "2024-01-02", "NA", "null", "a\tb | c", "[1, 2]", "x\u2028y"]
LONG = {"data__seq_len": 512}


def lines(field="text", extra=lambda n: {}):
    return "".join(json.dumps({field: text, **extra(n)}, ensure_ascii=False) + "\n" for n, text in enumerate(DOCUMENTS))


def table(separator=",", header=("id", "text"), **options):
    rows = [header, *([n, text][-len(header) :] for n, text in enumerate(DOCUMENTS))]
    csv.writer(out := io.StringIO(), delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


def columnar(write):
    write(pa.table({"Text": DOCUMENTS, "other": range(len(DOCUMENTS))}), out := io.BytesIO())
    return out.getvalue()


def arrow(new):
    def write(content, out):
        with new(out, content.schema) as writer:
            writer.write_table(content)

    return columnar(write)


RECORDS = [{"text": text} for text in DOCUMENTS]
SAVED = {
    "clean.jsonl": lines(),
    "bom.jsonl": lines().encode("utf-8-sig"),
    "utf16.jsonl": lines().encode("utf-16"),
    "utf16-unmarked.jsonl": lines().encode("utf-16-le"),
    "crlf-and-blanks.jsonl": "\r\n" + lines().replace("\n", "\r\n \r\n"),
    "no-last-newline.jsonl": lines().strip(),
    "joined.jsonl": lines().replace("\n{", "\n\ufeff{"),
    "case.jsonl": lines(" TEXT"),
    "changing-column.jsonl": lines(extra=lambda n: {"meta": [1, "a", {"b": 2}, [3], None][n % 5]}),
    "numbers.jsonl": lines().replace('"1.50"', "1.50"),
    "array.jsonl": json.dumps(RECORDS),
    "lines.json": lines(),
    "indented.json": json.dumps(RECORDS, indent=2),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "strings.json": json.dumps(DOCUMENTS),
    "json-lines.txt": lines(),
    "packed.jsonl.gz": gzip.compress(lines().encode("utf-16")),
    "packed.jsonl.zst": pa.compress(lines().encode(), "zstd", asbytes=True),
    "clean.csv": table(),
    "one-column.csv": table(header=("text",)),
    "one-column-semicolon.csv": table(";", header=("text",)),
    "excel.csv": ("sep=;\n" + table(";", ("ID", "Text"))).replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "Text,\nexported on Monday,\n,\n" + table() + ",\n",
    "quoted.csv": table("|", quoting=csv.QUOTE_ALL),
    "unicode-text.tsv": table("\t").encode("utf-16"),
    "clean.txt": "\n".join(DOCUMENTS),
    "unmarked.txt": "\n".join(DOCUMENTS).encode("utf-16-be"),
    "windows.txt": "\r\n\r\n".join(DOCUMENTS).encode("utf-16"),
    "old-mac.txt": "\r".join(DOCUMENTS),
    "table.parquet": columnar(pa.parquet.write_table),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
}


def save(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True, parents=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_batch(prepare, tmp_path, name):
    rows = epoch(prepare(save(tmp_path, name, SAVED[name]), **LONG))
    assert texts(rows) == sorted(DOCUMENTS)
    assert np.array_equal(rows.input_ids, epoch(prepare(save(tmp_path, "clean.jsonl", lines()), **LONG)).input_ids)


@pytest.mark.parametrize("name", ["clean.jsonl", "indented.json", "array.jsonl", "objects.json", "strings.json"])
@pytest.mark.parametrize("read", [61, 64, 97])
def test_json_is_read_alike_wherever_a_block_ends(prepare, tmp_path, monkeypatch, name, read):
    monkeypatch.setattr(json_text, "_READ", read)
    data = prepare(save(tmp_path, name, SAVED[name]), data__cache=tmp_path / "cache", **LONG)
    assert texts(epoch(data)) == sorted(DOCUMENTS)


def test_folders_globs_uris_and_datasets_give_the_same_documents(prepare, tmp_path):
    import datasets

    first, *rest = lines().split("\n")
    save(tmp_path, "corpus/z/1.jsonl", first)
    save(tmp_path, "corpus/a.jsonl", "\n".join(rest))
    for stray in ("README.md", ".ipynb_checkpoints/a.jsonl", "._a.jsonl", "picture.png"):
        save(tmp_path / "corpus", stray, "not data")
    dataset = datasets.Dataset.from_dict({"text": [*DOCUMENTS, "left out"]}).select(range(len(DOCUMENTS)))
    datasets.DatasetDict(test=dataset).save_to_disk(tmp_path / "saved")
    save(tmp_path, "repository/train.jsonl", lines())
    for source in (
        tmp_path / "corpus", f"{tmp_path}/corpus/**/*.jsonl", f"file://{tmp_path}/corpus", dataset,
        {"path": tmp_path / "saved", "split": "test"}, {"hub": tmp_path / "repository", "split": "train"},
    ):  # fmt: skip
        assert texts(epoch(prepare(source, **LONG))) == sorted(DOCUMENTS), source


def test_token_ids_come_as_rows_or_as_a_megatron_pair(prepare, tmp_path):
    sequences, first_sequences = [[5, 6, 7], [8, 40_000], [9, 10, 11, 12]], [0, 2, 3]  # two sentences make one document
    lengths = np.array([len(each) for each in sequences], np.int32)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 3) + lengths.tobytes()
    save(tmp_path, "c.idx", index + np.array([0, 6, 10, *first_sequences], np.int64).tobytes())
    save(tmp_path, "c.bin", np.concatenate(sequences).astype(np.uint16).tobytes())
    expected = epoch(
        prepare(save(tmp_path, "ids.jsonl", '{"input_ids": [5,6,7,8,40000]}\n{"input_ids": [9,10,11,12]}'))
    )
    assert sorted(expected.labels[expected.labels > 0]) == [6, 7, 8, 10, 11, 12, 40_000]
    for name in ("c", "c.bin", "c.*"):
        assert np.array_equal(epoch(prepare(tmp_path / name)).labels, expected.labels)
    with pytest.raises(InputError, match=r"c.idx, row 1: token id 40000 is beyond the model's vocabulary of 263"):
        prepare(tmp_path / "c", vocab=263)


def test_a_text_files_documents_can_be_lines_paragraphs_or_the_file(prepare, tmp_path):
    path = save(tmp_path, "book.txt", "a\r\n b\r\n\r\n\r\nc\r\n")
    found = {unit: texts(epoch(prepare({"path": path, "document": unit}))) for unit in ("line", "paragraph", "file")}
    assert found == {"line": [" b", "a", "c"], "paragraph": ["a\n b", "c"], "file": ["a\n b\n\n\nc"]}


GOOD = '{"text": "fine"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"text": "cut\n' + GOOD, "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", (GOOD + '{"text": "größe"}').encode("cp1252"), "line 2: the encoding is not UTF-8"),
        ("a.jsonl", GOOD + '{"body": "x", "url": 1}', "line 2: .*the fields found are: body, url"),
        ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: the text is not valid Unicode"),
        ("a.jsonl", GOOD + '{"text": {"a": 1}}', "line 2: the field holds a mapping"),
        ("a.jsonl", GOOD + "[" * 100_000, "line 2: the JSON is nested too deeply"),
        ("a.jsonl", GOOD + '{"prompt": "a", "completion": "b"}', "line 2: this source mixes text and chat"),
        ("a.csv", 'id,text\n1,"fi\nne"\n2,one,too many\n', "line 4: the row has 3 cells"),
        ("a.txt", "fine\n" + "x" * (MAX_RECORD + 9), "line 2: the record is longer than the limit"),
    ],
    ids=range(9),
)
def test_a_broken_record_is_named_and_skipped_only_on_request(prepare, tmp_path, name, content, message):
    path = save(tmp_path, name, content)
    with pytest.raises(InputError, match=message):
        prepare(path)
    report = prepare(path, data__broken="skip").report["sources"][0]
    assert report["skipped"] == {"broken": 1}
    assert report["documents"] >= 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": oops}\n]', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', "never closed"),
        ("a.csv", "id;body\n1;x\n", "line 1: .*the fields found are: id, body"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: a quote is out of place or never closed"),
        ("a.csv", b"PK\x03\x04....", "Excel workbook"),
        ("a.jsonl.gz", gzip.compress(lines().encode())[:-30], "damaged or cut short"),
        ("a.parquet", SAVED["table.parquet"][:-20], "damaged or cut short"),
        ("a.jsonl", "", "no documents to train on; it is empty"),
    ],
    ids=range(8),
)
def test_an_unreadable_file_is_refused_even_when_skipping(prepare, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        prepare(save(tmp_path, name, content), data__broken="skip")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_that_begins_in_another_script_asks_for_its_encoding(prepare, tmp_path, encoding):
    lines = ["Москва is a city", "Россия и мир"]
    path = save(tmp_path, "a.txt", "\n".join(lines).encode(encoding))
    with pytest.raises(InputError, match="set the source's `encoding`"):
        prepare(path, **LONG)
    assert texts(epoch(prepare({"path": path, "encoding": encoding}, **LONG))) == lines


def test_a_stray_zero_byte_beside_a_space_leaves_a_file_utf_8(prepare, tmp_path):
    lines = ["Größe is \0 stray.", "One is a word."]
    assert texts(epoch(prepare(save(tmp_path, "a.txt", "\n".join(lines).encode()), **LONG))) == lines


def test_empty_texts_and_copies_are_counted_and_a_stated_encoding_is_used(prepare, tmp_path):
    content = '{"text": null}\n{"text": " "}\n{"text": NaN}\n' + '{"text": "größe"}\n' * 3
    data = prepare({"path": save(tmp_path, "a.jsonl", content.encode("cp1252")), "encoding": "cp1252"})
    assert (data.report["sources"][0]["skipped"], data.report["sources"][0]["duplicates"]) == ({"empty": 3}, 2)
    assert texts(epoch(data)) == ["größe"] * 3
