"""Records with images: their spellings, real files, bad input, and what identifies an image."""

import base64
import gc
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from packtrain import InputError
from packtrain.data.cache.image_store import stored_bytes
from packtrain.data.cache.pruning import prune_cache
from packtrain.data.cache.token_files import TokenFiles
from packtrain.data.documents.image_fields import STRAY_MARKER
from packtrain.data.images.decoding import decoded
from packtrain.data.prepare import prepare_data
from packtrain.data.report import describe_batch
from packtrain.preparation.images import with_vision_stated
from packtrain_models.forest import sort_sequences
from packtrain_models.from_transformers.processor import load_processor
from packtrain_models.image_marks import images_in, is_image, marked_ids
from tests.support.image_models import image_model, image_records, noise, processed
from tests.support.prepared_data import epoch

QUESTION, ANSWER = {"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "Noise."}
RECORD = {"messages": [QUESTION, ANSWER], "images": ["a.png"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return image_model(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.fixture
def recipe(make_recipe, model, tmp_path):
    noise(tmp_path / "a.png", (37, 23), 0)

    def make(records, source=(), **more):
        if isinstance(records, list):
            (tmp_path / "records.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))
            records = tmp_path / "records.jsonl"
        data = {"sources": [{"path": records, **dict(source)}], "seq_len": 97, "cache": tmp_path / "cache"}
        return make_recipe(**{"model": {"source": model}, "data": data} | more)

    return make


@pytest.fixture
def prepare(recipe):
    return lambda *arguments, **more: prepare_data(with_vision_stated(recipe(*arguments, **more)), 331)


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}, ANSWER]}


def test_every_spelling_gives_the_tokens_of_the_models_own_processor(prepare, model, tmp_path):
    import datasets

    content = (tmp_path / "a.png").read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    turns = [{"from": "human", "value": QUESTION["content"]}, {"from": "gpt", "value": "Noise."}]
    spellings = [
        RECORD,
        asking({"type": "image"}) | {"images": [str(tmp_path / "a.png")]},
        asking({"type": "image", "image": "a.png"}),
        asking({"type": "image_url", "image_url": {"url": url}}),
        {"conversations": turns, "image": "a.png"},
        {"instruction": QUESTION["content"], "output": "Noise.", "images": [f"file://{tmp_path}/a.png"]},
        {"prompt": [{"role": "user", "content": "What is it?"}], "completion": [ANSWER], "image": url},
    ]
    found = [prepare([each]) for each in spellings]
    found.append(
        prepare(
            [{"messages": RECORD["messages"], "photo": "../a.png"}],
            {"columns": {"images": "photo"}, "image_folder": f"{tmp_path}/cache"},
        )
    )
    table = datasets.Dataset.from_list([RECORD | {"images": [{"bytes": content, "path": "gone.png"}]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "table.parquet")
    table.save_to_disk(tmp_path / "arrow")
    found += prepare(tmp_path / "table.parquet"), prepare(tmp_path / "arrow")
    assert [each.digests for each in found] == [found[0].digests] * len(found)

    processor = load_processor(model)
    inputs, start = processed(processor, RECORD["messages"], [tmp_path / "a.png"])
    rows, expected = epoch(found[0]), inputs["input_ids"][0].tolist()
    ids = rows.input_ids[0, : len(expected)]
    assert np.where(is_image(ids), processor.image_token_id, ids).tolist() == expected
    assert rows.labels[rows.labels >= 0].tolist() == expected[start:]
    count = expected.count(processor.image_token_id)
    assert f": 37 x 23 pixels, {count} tokens⟩<|vision_end|>What is it?" in "".join(describe_batch(found[0], [rows]))


def test_real_files_decode_as_in_transformers(prepare, tmp_path):
    picture = Image.open(tmp_path / "a.png")
    rotated = Image.Exif()
    rotated[0x0112] = 6
    see_through = picture.convert("RGBA")
    see_through.putalpha(picture.convert("L"))
    files = {
        "rotated.jpg": (picture, {"exif": rotated}),
        "cmyk.jpg": (picture.convert("CMYK"), {}),
        "grey.jpg": (picture.convert("L"), {}),
        "palette.png": (picture.convert("P"), {"transparency": 3}),
        "transparent.png": (see_through, {}),
        "lossy.webp": (see_through, {}),
    }
    for name, (image, options) in files.items():
        image.save(tmp_path / name, **options)
    data = prepare([RECORD | {"images": [name]} for name in files])
    rows = epoch(data)
    documents = [(each, ids) for ids, row in zip(rows.input_ids, rows.documents, strict=True) for each in row]
    assert len(documents) == len(files)
    for document, ids in documents:
        (image,) = images_in(ids[document.start :][: document.length])
        ours = decoded(stored_bytes(TokenFiles(data.root, None, 0), image.key))
        assert np.array_equal(ours, load_image(str(tmp_path / list(files)[document.row - 1])))
    assert ": 23 x 37 pixels" in "".join(describe_batch(data, [rows]))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (RECORD | {"images": ["gone.png"]}, r"the image '.*gone\.png' is missing"),
        (RECORD | {"images": ["cut.png"]}, r"the image 'cut\.png' is damaged \("),
        (RECORD | {"images": ["records.jsonl"]}, "in none of the formats"),
        (RECORD | {"images": ["large.png"]}, r"has 50 x 41 pixels, more than data\.max_image_pixels"),
        (RECORD | {"images": ["http://127.0.0.1:1/a.png"]}, "never fetched.*download the images"),
        (RECORD | {"images": ["a.png"] * 2}, "it has 1 <image> markers or image parts, and 2 images"),
        (RECORD | {"images": []}, "it has 1 <image> markers or image parts, and 0 images"),
        (RECORD | {"images": [3]}, "an image is a int"),
        (RECORD | {"images": ["thin.png"]}, "has 1000 x 1 pixels, and the model's processor refuses"),
        (RECORD | {"videos": ["a.mp4"]}, "the field videos holds a video"),
        (asking({"type": "audio", "audio": "a.wav"}), "a part of the type audio"),
        (RECORD | {"messages": [QUESTION | {"content": "?"}, ANSWER | {"content": "<image>"}]}, "an answer holds"),
    ],
)
def test_a_bad_record_is_named_by_its_file_and_line(prepare, tmp_path, record, message):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:300])
    whole = noise(tmp_path / "large.png", (50, 41), 0).read_bytes()
    (tmp_path / "large.png").write_bytes(whole[:60])  # its size is refused although its pixels cannot be decoded
    noise(tmp_path / "thin.png", (1000, 1), 0)
    with pytest.raises(InputError, match=rf"records\.jsonl, line 2: .*{message}"):
        prepare([RECORD, record], data__max_image_pixels=2000)


def test_renaming_changes_nothing_and_an_edit_is_noticed(prepare, tmp_path):
    first = prepare([RECORD]).digests
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png")
    assert prepare([RECORD | {"images": ["b.png"]}]).digests == first
    noise(tmp_path / "b.png", (37, 23), 1)
    assert prepare(tmp_path / "records.jsonl").digests != first


def test_the_cache_keeps_an_images_own_bytes_mends_them_and_prunes_them(prepare, tmp_path):
    root = prepare([RECORD]).root
    (stored,) = (path for path in (root / "images").iterdir() if not path.suffix)
    whole = stored.read_bytes()
    assert whole[16:] == (tmp_path / "a.png").read_bytes()
    stored.write_bytes(whole[:-9])
    data = prepare(tmp_path / "records.jsonl")
    prune_cache(str(tmp_path / "cache"), 0)
    assert stored.read_bytes() == whole
    data.publish()
    assert stored_bytes(TokenFiles(tmp_path / "another node", data.plan.store, 0), stored.name) == whole[16:]
    del data
    gc.collect()  # which releases the claim on the corpus
    prune_cache(str(tmp_path / "cache"), 0)
    assert not list((root / "images").iterdir())


def test_truncation_never_cuts_an_image_in_two(prepare):
    record = {"messages": [QUESTION, ANSWER] * 2, "images": ["a.png"] * 2}
    whole = epoch(prepare([record], data__seq_len=211)).input_ids[0]
    second = images_in(whole)[1]
    rows = epoch(prepare([record], data__seq_len=second.stop - 2, data__overlong="truncate"))
    assert (rows.documents[0][0].length, len(images_in(rows.input_ids[0]))) == (second.start, 1)


def test_only_the_same_image_is_a_shared_prefix():
    def shared(one, other):
        documents = [
            np.concatenate([np.arange(9), marked_ids(key, 7), [5, end]]) for key, end in ((one, 1), (other, 2))
        ]
        return sort_sequences(np.concatenate(documents), [18, 18], 0).shared[1]

    assert shared("abc", "abc") == 17
    assert shared("abc", "abd") == 9
    assert shared("1" + "0" * 18 + "7", "2" + "0" * 18 + "7") == 9  # their first two ids are the same


def test_the_tower_is_loaded_only_for_data_with_images(recipe, prepare, tmp_path):
    assert with_vision_stated(recipe([RECORD | {"images": []}])).model.vision is None
    assert with_vision_stated(recipe(image_records(tmp_path))).model.vision == "frozen"
    with pytest.raises(InputError, match=r"line 1: the field images holds an image.*model\.vision"):
        prepare([RECORD], model__vision="none")
    passed_over = prepare([RECORD], {"columns": {"images": None}})
    assert (passed_over.codec.images, passed_over.report["sources"][0]["notes"]) == (None, [STRAY_MARKER])


def test_the_processors_settings_change_the_tokens_and_go_into_an_export(prepare):
    size = {"shortest_edge": 64, "longest_edge": 600}
    usual, smaller = prepare([RECORD]), prepare([RECORD], model__processor={"size": size})
    assert images_in(epoch(smaller).input_ids[0])[0].tokens < images_in(epoch(usual).input_ids[0])[0].tokens
    assert json.loads(smaller.codec.images.files.for_an_export["preprocessor_config.json"])["size"] == size
    with pytest.raises(InputError, match=r"model\.processor has sise, but its settings are"):
        prepare([RECORD], model__processor={"sise": size})
