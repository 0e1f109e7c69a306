"""The benchmark's report. No test looks at how fast anything is."""

import json

import pytest

from vkcompute._cli import bench as _bench
from vkcompute._cli.main import main


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(_bench, "_MOST_STEPS", 0)


@pytest.mark.with_numba(slow=True)
def test_json_has_time_rate_and_share(compute, capsys):
    assert main(["bench", "--device", compute.device, "--largest", "18", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    results = {(row["step"], row["tensors"]): row for row in report["results"]}
    assert (len(results), report["device"]) == (11, compute.name)
    row = results["Adam", "1,000 x 256"]
    assert row["gb_per_s"] * row["seconds"] == pytest.approx(28 * 256_000 / 1e9)
    assert row["share"] == pytest.approx(row["gb_per_s"] / report["streaming_gb_per_s"])


def test_the_table(capsys):
    main(["bench", "--device", "cpu", "--largest", "10"])
    assert capsys.readouterr().out.splitlines()[-1].split()[:2] == ["Adam", "2^10"]


def test_gpt2_small_has_its_published_size():
    assert (len(_bench.GPT2_SMALL), sum(_bench.GPT2_SMALL)) == (148, 124_439_808)
