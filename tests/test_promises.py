"""What a release has promised still holds. The fixtures are never made anew."""

import json
import pickle

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close, run_python
from interface import arguments, public_objects

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("interface-*.jsonl")), ids=lambda p: p.stem)
def test_every_released_name_takes_its_released_arguments(path):
    now = {name: arguments(value) for name, value in public_objects()}
    for name, positional, keywords in map(json.loads, path.read_text("utf-8").splitlines()):
        own_positional, own_keywords = now[name]
        assert own_positional[: len(positional)] == positional, name
        assert set(keywords) <= {*own_keywords, *own_positional}, name
        added = {*own_positional, *own_keywords} - {*positional, *keywords}
        assert all("=" in argument or "*" in argument for argument in added), name


def test_pickled_optimizers_of_the_first_release_go_on():
    """A pickle names private classes, and so does a checkpoint of ZeroRedundancyOptimizer."""
    saved = pickle.loads((FIXTURES / "objects-0.1.0.pickle").read_bytes())

    # SGD with a momentum of 0.5, warmed up to a rate of 0.5, after gradients of 1, inf and 1.
    optimizer = saved["torch"]
    (p,) = optimizer.param_groups[0]["params"]
    assert (optimizer.steps_taken, optimizer.skipped_steps) == (2, 1)
    assert optimizer.settings()["grad_scale"] == 2
    p.grad = torch.full((2,), 2.0)
    optimizer.step()
    assert p.tolist() == [-0.25 * 1.5 - 0.5 * 1.75] * 2

    # Adam at a rate of 0.5, after a gradient of 1.
    weights = np.zeros(2, np.float32)
    saved["thinc"]((1, "W"), weights, -np.ones(2, np.float32))
    assert_close(weights, [0.5 * 0.01 / 0.19] * 2)


def test_a_finalizer_can_take_the_state_when_nothing_can_be_imported_any_more():
    output = run_python("""
        import numpy as np, vkcompute as vkc

        class Trainer:
            optimizer = vkc.optim.SGD([np.ones(1)], lr=0.5, device="cpu")

            def __del__(self):
                print(self.optimizer.state_dict()["param_groups"][0]["lr"])

        trainer = Trainer()
    """).stdout
    assert output == "0.5\n"
