"""What a release has promised still holds. The fixtures are never made anew."""

import json
import pickle

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_close, run_python
from interface import arguments, public_objects

from vkcompute import optim

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("interface-*.jsonl")), ids=lambda p: p.stem)
def test_every_released_name_takes_its_released_arguments(path):
    """A name stands alone where the release's docs show no call of it."""
    now = {name: arguments(value) for name, value in public_objects()}
    for name, *signature in map(json.loads, path.read_text("utf-8").splitlines()):
        own_positional, own_keywords = now[name]
        if not signature or name == "vkcompute.Array":  # No docs have shown its constructor.
            continue
        positional, keywords = signature
        for old, new in zip(positional, own_positional[: len(positional)], strict=True):
            assert old in (new, new.partition("=")[0]), name  # It may have gained a default.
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


@pytest.fixture
def released():
    return pickle.loads((FIXTURES / "objects-2083aea.pickle").read_bytes())


def test_a_loss_scale_pickled_right_after_a_step_goes_on(released):
    """It names the clocks of that step, and the values drawn from the optimizer's iterator."""
    # It began at 8 and saw an overflow and a good step. The last step's outcome was still unknown.
    scale, weights = released["loss_scale"], np.zeros(2)
    optimizer = optim.SGD(
        [weights], released["rates"], grad_scale=scale, skip_nonfinite=True, device="cpu"
    )
    scales = []
    for _ in range(3):
        scales.append(scale.scale(1))
        optimizer.step(gradients=[np.full(2, scales[-1])])
    assert scales == [4, 4, 8]
    assert weights.tolist() == [-(0.25 + 0.125 + 0.0625)] * 2


def test_a_pickled_optimizer_goes_on_where_its_iterator_was(released):
    optimizer = released["torch"]  # It has taken the first two of the rates 1, 2, 4, 8 and 16.
    (p,) = optimizer.param_groups[0]["params"]
    p.grad = torch.ones(2)
    optimizer.step(), optimizer.step()
    assert p.tolist() == [-15, -15]


def test_every_pickled_schedule_gives_its_rates(released):
    at_step_2 = dict(
        constant=0.5,
        linear=0.5,
        warmup=0.5,
        cosine=0.5,
        cosine_restarts=1,
        step=0.5,
        exponential=0.25,
        one_cycle=1,
        one_cycle_beta=0.85,
        warmup_stable_decay=0.75,
        noam=(4 * 3) ** -0.5,
        join=3,
    )
    weights = {name: np.zeros(1) for name in released["schedules"]}
    groups = [{"params": weights[name], "lr": lr} for name, lr in released["schedules"].items()]
    optimizer = optim.SGD(groups)
    for gradient in (0, 0, -1):
        optimizer.step(gradients=[[gradient]] * len(groups))
    assert {name: w[0] for name, w in weights.items()} == pytest.approx(at_step_2)


def test_pickled_parameters_settings_and_records_open(released):
    optim.SGD([released["parameter"]], lr=0.25, device="cpu").step()
    assert released["parameter"].data.tolist() == [0.75, 1]
    muon = optim.Muon([np.ones((2, 2))], **released["settings"])
    assert muon.settings()["ns_coefficients"] == (3.4445, -4.775, 2.0315)
    device, stats, time = released["records"]
    assert (device.memory, stats.bytes_allocated, time.seconds) == (2**33, 5, 0.5)


def test_a_pickled_model_with_numpy_weights_goes_on(released):
    model, t = released["model"].to("cpu").eval(), torch.nn
    layers = t.GELU(), t.Tanh(), t.ReLU(), t.Sigmoid(), t.Softmax(-1)
    twin = t.Sequential(t.Embedding(3, 2), t.Linear(2, 4), t.LayerNorm(4), *layers)
    twin.load_state_dict({name: torch.tensor(w) for name, w in model.state_dict().items()})
    assert_close(model([2, 0]), twin(torch.tensor([2, 0])).detach())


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


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_released_distributed_checkpoint_resumes_as_the_manual_says(tmp_path):
    """SGD at a rate and a momentum of 0.5, clipped at 1, after a gradient of [4, -0.5]."""
    from torch.distributed.checkpoint import format_utils

    import vkcompute.torch

    format_utils.dcp_to_torch_save(FIXTURES / "distributed-2083aea", tmp_path / "saved")
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = vkcompute.torch.SGD(model.parameters(), device="cpu")
    optimizer.load_state_dict(torch.load(tmp_path / "saved")["optimizer"])
    model.weight.data.zero_()
    model.weight.grad = torch.tensor([[4.0, 0]])
    optimizer.step()
    assert model.weight.tolist() == [[-0.5 * (0.5 * 1 + 1), -0.5 * (0.5 * -0.5)]]


@pytest.mark.parametrize(
    ("module", "name"), [("_sgd", "SGD"), ("_adam_variants", "NAdam"), ("_lion", "Lion")]
)
def test_a_pickled_class_opens_under_the_module_that_it_had(module, name):
    assert pickle.loads(f"cvkcompute.optim.{module}\n{name}\n.".encode()) is getattr(optim, name)
