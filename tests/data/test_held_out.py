"""Which files a source names, and that held-out documents are never trained by accident."""

import json
import random

import pytest
from huggingface_hub import constants

from packtrain import InputError, Recipe
from packtrain.data.documents.hub import pinned_revision
from packtrain.data.documents.listing import list_files
from packtrain.data.order.samples import Samples
from packtrain.jobs.shipping import pack
from packtrain.recipe.data import Source
from packtrain.runs.commits.pinning import with_models_pinned
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from tests.support.prepared_data import epoch, texts


def write(folder, files):
    for name, documents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/0.jsonl", "dev/0.jsonl", "test/0.jsonl"),
        ("wiki.jsonl", "wiki.valid.jsonl", "wiki_eval.jsonl"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "/**/*.jsonl"])
def test_a_folder_of_splits_needs_a_split_and_the_advice_works(prepare, tmp_path, names, pattern):
    path = f"{write(tmp_path / 'set', {name: [str(n)] for n, name in enumerate(names)})}{pattern}"
    with pytest.raises(InputError, match=r"holds the splits .* data\.sources\.0\.split=train"):
        prepare(path)
    held_out = [{"path": path, "split": "validation"}]
    data = prepare({"path": path, "split": "train"}, data__validation=held_out)
    assert texts(epoch(data)) == ["0"]
    assert data.report["validation"]["documents"] == 1
    assert texts(epoch(prepare({"path": path, "split": "all"}))) == ["0", "1", "2"]
    with pytest.raises(InputError, match=r"has no split other; set data\.sources\.0\.split to one of"):
        prepare({"path": path, "split": "other"})


def test_words_that_only_resemble_a_split_and_the_folders_own_name_are_none(prepare, tmp_path):
    folder = write(tmp_path / "test", {"contest.jsonl": ["a"], "devon.jsonl": ["b"], "constraints.jsonl": ["c"]})
    assert texts(epoch(prepare(folder))) == ["a", "b", "c"]


def test_a_dataset_of_splits_is_not_validated_on_its_training_split(prepare, corpus):
    import datasets

    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")})
    assert texts(epoch(prepare({"dataset": splits}))) == ["train"]
    with pytest.raises(InputError, match=r"set data\.validation\.0\.split to one of train, test"):
        prepare(corpus, data__validation=[{"dataset": splits}])


def test_a_validation_document_is_left_out_of_training_in_every_phase(prepare, tmp_path):
    write(tmp_path, {"all.jsonl": [f"text {n}" for n in range(23)], "held.jsonl": ["text 3", "text 17", "another"]})
    phases = [{"start": 2, "set": {"data.seq_len": 23}}]
    data = prepare(tmp_path / "all.jsonl", data__validation=[tmp_path / "held.jsonl"], phases=phases)
    assert (data.report["sources"][0]["documents"], data.report["sources"][0]["in_validation"]) == (21, 2)
    rows = (Samples(data.plan, data.root).train(data.plan.phase(n).samples(n)) for n in range(1, 9))
    trained = b"".join(bytes(min(each, 255) for each in row) for batch in rows for row in batch.input_ids.tolist())
    assert [n for n in range(23) if b"text %d\xff" % n not in trained] == [3, 17]
    assert data.digests != prepare(tmp_path / "all.jsonl").digests
    with pytest.raises(InputError, match=r"data\.validation has them all"):
        prepare(tmp_path / "held.jsonl", data__validation=[tmp_path / "held.jsonl"])


def test_a_glob_finds_the_same_files_in_a_bucket_as_on_disk(bucket, tmp_path):
    folders = ["", "en-1/", "en-2/deep/", "en-2/deep/er/", "fr-1/", "test/", ".hidden/", "en-1/.git/", "^x/"]
    for name in (folder + file for folder in folders for file in ("a.jsonl", "b1.txt", ".c.jsonl", "README.md")):
        for root in (Location.of(tmp_path), bucket / "globs"):
            (root / name).write(b"x")

    def found(root, pattern):
        try:
            files = list_files("source", str(Location(f"{root.path}/{pattern}", root.query)))
        except InputError:
            return []
        return [each.path.removeprefix(f"{root.path}/") for each in files]

    expected = ["en-1/a.jsonl", "en-2/deep/a.jsonl", "en-2/deep/er/a.jsonl"]
    assert found(bucket / "globs", "en-*/**/*.jsonl") == expected
    draw = random.Random(0)
    parts, endings = (
        ["*", "**", "en-*", "[ef]?-1", "[!e]*", "[^e]*", "deep", ".*"],
        ["*.jsonl", "b[0-9].txt", "*", "**"],
    )
    patterns = {"/".join([*draw.choices(parts, k=draw.randrange(3)), draw.choice(endings)]) for _ in range(70)}
    on_disk = {pattern: found(Location.of(tmp_path), pattern) for pattern in patterns}
    assert {pattern: found(bucket / "globs", pattern) for pattern in patterns} == on_disk
    assert len({tuple(each) for each in on_disk.values()}) > 15


def test_a_hub_dataset_is_held_to_the_commit_that_the_run_began_with(make_recipe, tmp_path, monkeypatch):
    """The hub here is its own cache, read offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def move_main(commit):
        for name, text in (("refs/main", commit), (f"snapshots/{commit}/README.md", "")):
            Location.of(tmp_path / "datasets--team--chats" / name).write(text.encode())

    held_out = {"hub": "team/chats", "split": "test"}
    recipe = make_recipe(
        data__sources=[{"hub": "team/chats"}], data__validation=[held_out], evaluation__tasks=[held_out]
    )
    folder = RunFolder(Location.of(recipe.run.dir))
    move_main(old := "a" * 40)
    folder.write_recipe(with_models_pinned(recipe, folder), None)
    move_main(new := "b" * 40)
    for each, commit in ((with_models_pinned(recipe, folder), old), (with_models_pinned(recipe, None), new)):
        assert [it.revision for it in (*each.sources_by_key().values(), *each.evaluation.tasks)] == [commit] * 3
    assert pinned_revision(Source(hub="team/chats", revision=new), [Source(hub="team/chats", revision=old)]) == new
    moved_on = folder.stored_recipe().override(["data.sources.0.hub=team/other"])
    assert moved_on.data.sources[0].revision is None


def test_a_job_brings_only_the_split_that_its_source_names(make_recipe, prepare, tmp_path):
    folder = write(tmp_path / "set", {"train.jsonl": ["a"], "more.jsonl": ["b"], "test.jsonl": ["c"]})
    (job := tmp_path / "job").mkdir()
    pack(make_recipe(data__sources=[{"path": folder, "split": "train"}]), job)
    assert len(list(job.rglob("*.jsonl"))) == 2
    assert texts(epoch(prepare(Recipe.load(job / "recipe.yaml").data.sources[0].model_dump()))) == ["a", "b"]
