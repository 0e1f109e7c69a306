import pytest

from vkcompute._cli.main import main


@pytest.fixture
def tiny():
    import tiny_models  # It needs optional packages, and a conftest.py cannot be skipped.

    return tiny_models


@pytest.fixture
def model(tiny, tmp_path_factory):
    return tiny.shared(tmp_path_factory, "llama")


@pytest.fixture
def command(tiny, capsys, tmp_path, monkeypatch):
    """Runs it in an empty folder but for rows.jsonl, and returns all that it prints."""
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "rows.jsonl")

    def call(*arguments, status=0):
        capsys.readouterr()
        found, printed = main([*map(str, arguments)]), "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return call


@pytest.fixture
def finetune(command):
    def call(model, *flags, out="out", data="rows.jsonl", device="cpu", status=0):
        own = "--out", out, "--device", device, "--learning-rate", 0.01, "--batch-size", 4
        return command("finetune", model, data, *own, *flags, status=status)

    return call
