"""Models and data sets by their names on the hub, with no network."""

import sys

import pytest
import tiny_models as tiny
from autodiff import assert_near
from helpers import run_python

import vkcompute as vkc
from vkcompute import lm
from vkcompute.lm import _files

pytestmark = pytest.mark.any_driver


@pytest.mark.slow
def test_shards_that_hf_download_has_fetched_load_offline(tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    folder = tiny.save(repository / "snapshots" / commit, shard="20KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    code = (
        "from vkcompute import lm; print(lm.load('someone/tiny', 'cpu')[0]([[5]]).numpy()[0, 0, 7])"
    )
    printed = run_python(code, HF_HUB_OFFLINE="1", HF_HUB_CACHE=tmp_path).stdout
    assert_near(float(printed), tiny.logits(tiny.theirs(folder), [[5]])[0, 0, 7])


def test_a_download_that_breaks_off_says_to_run_again(command, monkeypatch):
    def download(repository, name):
        raise _files.httpx.RemoteProtocolError("peer closed connection")

    monkeypatch.setattr(_files, "hf_hub_download", download)
    assert "run this again" in command(
        "generate", "someone/tiny", "Hi", "--device", "cpu", status=1
    )


def test_a_model_from_a_mirror_that_gives_bare_404s_merges(model, tmp_path, monkeypatch):
    def download(repository, name):
        if (model / name).exists():
            return model / name
        response = _files.httpx.Response(404, request=_files.httpx.Request("HEAD", "/"))
        cause = _files.errors.HfHubHTTPError("Not Found", response=response)
        raise _files.errors.LocalEntryNotFoundError(name) from cause

    monkeypatch.setattr(_files, "hf_hub_download", download)
    monkeypatch.setattr(
        lm._loading.AutoTokenizer, "from_pretrained", lambda *_, **__: tiny.new_tokenizer()
    )
    lm.save_merged(*lm.load("someone/tiny", "cpu"), tmp_path)
    assert {x.name for x in tmp_path.iterdir()} == {x.name for x in model.iterdir()}


def test_a_data_set_comes_through_datasets(model, monkeypatch, caplog):
    import datasets

    def load_dataset(name, configuration):
        assert (name, configuration) == ("someone/sums", "main")
        splits = dict(train="ab", validation="c", test="d")
        return datasets.DatasetDict(
            {k: datasets.Dataset.from_dict(dict(text=[*x])) for k, x in splits.items()}
        )

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    loaded = lm.load(model, "cpu")
    examples = lm.read_examples("someone/sums:main", loaded[1])
    assert [loaded[1].decode(x.tokens[:-1]) for x in examples] == ["a", "b"]
    assert "Not read: test" in caplog.text
    assert lm.evaluate(*loaded, "someone/sums:main") == lm.evaluate(*loaded, [dict(text="c")])
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(vkc.Error, match="pip install datasets"):
        lm.read_examples("someone/sums", loaded[1])
