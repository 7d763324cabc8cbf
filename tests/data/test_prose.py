"""What one document is in a plain text file."""

import gzip
import random
import textwrap

import pytest

from packtrain import InputError
from tests.support.prepared_data import epoch, texts

_DRAW = random.Random(0)
_WORDS = ["the", "rank", "waits", "for", "a", "slower", "replica", "while", "its", "gradient", "crosses", "größe"]
SENTENCES = [f"{' '.join(_DRAW.choices(_WORDS, k=_DRAW.randint(5, 23))).capitalize()}." for _ in range(31)]
PARAGRAPHS = [" ".join(SENTENCES[start : start + 5]) for start in range(0, 31, 5)]


def documents(prepare, path, **keys):
    return texts(epoch(prepare({"path": path, **keys}, data__seq_len=9001)))


@pytest.mark.parametrize("width", [40, 72, 120])
@pytest.mark.parametrize("between", ["\n\n", "\n"])
def test_wrapped_prose_stays_whole(prepare, tmp_path, width, between):
    prose = between.join(textwrap.fill(each, width) for each in PARAGRAPHS)
    (tmp_path / "book.txt").write_text(prose, newline="\r\n")
    (tmp_path / "book.txt.gz").write_bytes(gzip.compress(prose.encode()))
    assert documents(prepare, tmp_path / "book.txt") == documents(prepare, tmp_path / "book.txt.gz") == [prose]


@pytest.mark.parametrize("lines", [SENTENCES, PARAGRAPHS, [each[:-1].lower() for each in SENTENCES], _WORDS])
def test_a_list_of_texts_has_a_document_on_each_line(prepare, tmp_path, lines):
    (path := tmp_path / "list.txt").write_text("\n".join(lines) + "\n")
    assert documents(prepare, path) == sorted(lines)


def test_a_file_that_could_be_either_asks_for_document_even_if_broken_records_are_skipped(prepare, tmp_path):
    (path := tmp_path / "notes.txt").write_text("\n\n".join(PARAGRAPHS))
    with pytest.raises(InputError, match=r"notes\.txt.*blank lines.*`document` to file .* paragraph .* or line"):
        prepare(path, data__broken="skip")
    assert documents(prepare, path, document="paragraph") == sorted(PARAGRAPHS)
    assert documents(prepare, path, document="file") == ["\n\n".join(PARAGRAPHS)]
