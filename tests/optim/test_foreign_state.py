"""State that other libraries wrote, and torch's tools for checkpoints and for compiling."""

import copy
import pickle

import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from helpers import EVERYTHING, assert_close
from torch.distributed.checkpoint import state_dict as tools

import vkcompute.torch as ours
from vkcompute import CheckpointError
from vkcompute.optim import schedules

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TWINS = "Adam AdamW SGD RMSprop NAdam RAdam Adamax Adagrad Adadelta Adafactor Muon".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def _nothing_to_compile(monkeypatch):
    monkeypatch.setenv("VKCOMPUTE_NUMBA", "0")


def network(width=4):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(2)))


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for p in model.parameters():
            p.grad = torch.randn_like(p)
        optimizer.step()
        optimizer.zero_grad()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def saved_by(cls, **settings):
    model = network()
    optimizer = cls(model.named_parameters(), lr=0.1, **settings)
    train(model, optimizer, range(2))
    return optimizer.state_dict()


def resumed(cls, saved, **options):
    model = network()
    optimizer = cls(model.named_parameters(), **options)
    optimizer.load_state_dict(copy.deepcopy(saved))
    return train(model, optimizer, [2, 3])


@pytest.mark.parametrize("name", TWINS[:-1])
def test_a_group_may_lack_whatever_torch_does_without(name):
    theirs, resumable = getattr(torch.optim, name), 0
    saved = saved_by(theirs)
    (group,) = saved["param_groups"]
    recent = {"foreach", "fused", "capturable", "differentiable", "maximize", "param_names"}
    for lacking in [*({key} for key in group), *({key, *recent} for key in group)]:
        older = saved | {"param_groups": [{k: v for k, v in group.items() if k not in lacking}]}
        try:
            expected = resumed(theirs, older)
        except KeyError:
            continue
        resumable += 1
        assert_close(resumed(getattr(ours, name), older, device="cpu"), expected, 1e-4)
    assert resumable


def test_what_wrappers_add_to_a_state_dict_is_borne_as_torch_bears_it(caplog):
    saved = saved_by(torch.optim.Adam)
    (group,) = saved["param_groups"]
    group |= {"wd": 0.5, "param_names": [f"module.{name}" for name in group["param_names"]]}
    for state in saved["state"].values():
        state |= {"step": state["step"].reshape(1), "slow_buffer": torch.ones(4, 4)}
    saved["state"]["rounds"] = 3
    expected = resumed(torch.optim.Adam, saved)
    assert_close(resumed(ours.Adam, saved, device="cpu"), expected, 1e-4)
    assert "['rounds', 'slow_buffer', 'wd']" in caplog.text


def test_a_count_that_is_kept_for_the_group_is_used():
    saved = saved_by(torch.optim.Adam)
    expected = resumed(torch.optim.Adam, saved)
    for state in saved["state"].values():
        del state["step"]
    with pytest.raises(CheckpointError, match="no 'step'"):
        resumed(ours.Adam, saved, device="cpu")
    saved["param_groups"][0]["step"] = 2
    assert_close(resumed(ours.Adam, saved, device="cpu"), expected, 1e-4)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_run_of_the_schedulefree_package_goes_on(compute, mode):
    model = network()
    theirs = schedulefree.AdamWScheduleFree(model.parameters(), 0.1, warmup_steps=4, r=1)
    theirs.train()
    train(model, theirs, range(3))
    getattr(theirs, mode)()
    twin = copy.deepcopy(model)
    optimizer = ours.ScheduleFreeAdamW(twin.parameters(), device=compute)
    optimizer.load_state_dict(theirs.state_dict())
    optimizer.train(), theirs.train()
    assert_close(train(twin, optimizer, range(3, 6)), train(model, theirs, range(3, 6)), 1e-4)


def test_a_refusal_names_the_writers_layout():
    saved = saved_by(torch.optim.Adam)
    saved["state"] = {key: {"step": 2, "state1": torch.ones(4, 4)} for key in saved["state"]}
    with pytest.raises(CheckpointError, match=r"'betas'.* in a group.*\['state1', 'step'\] for a"):
        resumed(ours.Adam, saved, device="cpu")
    with pytest.raises(CheckpointError, match=r"this one has \['optimizer'\]"):
        resumed(ours.Adam, {"optimizer": saved}, device="cpu")


def through_dcp(model, source, make, folder, **options):
    """A copy of the model, and an optimizer of it that has loaded the source's checkpoint."""
    twin, options = copy.deepcopy(model), tools.StateDictOptions(**options)
    target = make(twin)
    dcp.save(tools.get_optimizer_state_dict(model, source, options=options), checkpoint_id=folder)
    state = tools.get_optimizer_state_dict(twin, target, options=options)
    dcp.load(state, checkpoint_id=folder)
    tools.set_optimizer_state_dict(twin, target, state, options=options)
    return twin, target


@pytest.mark.parametrize("name", [*TWINS, "plain SGD"])
def test_a_distributed_checkpoint_goes_from_torch_to_ours_and_back(tmp_path, name):
    settings = {"momentum": 0.5} if name == "SGD" else {}
    theirs, mine = (getattr(module, name.split()[-1]) for module in (torch.optim, ours))
    whole, model = network(), network()
    expected = train(whole, theirs(whole.parameters(), 0.01, **settings), range(6))
    optimizer = theirs(model.parameters(), 0.01, **settings)
    for steps, make in [
        ([0, 1], lambda m: mine(m.parameters(), max_grad_norm=1e9, device="cpu", **settings)),
        ([2, 3], lambda m: theirs(m.parameters(), **settings)),
    ]:
        train(model, optimizer, steps)
        model, optimizer = through_dcp(model, optimizer, make, tmp_path / str(steps[0]))
    assert_close(train(model, optimizer, [4, 5]), expected, 1e-2 if name == "Muon" else 1e-4)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Muon", "Lion"])
@pytest.mark.parametrize("option", ["strict", "full_state_dict", "flatten_optimizer_state_dict"])
def test_every_option_survives_a_distributed_checkpoint(tmp_path, name, option):
    def make(model, **options):
        """Without options, it has only those that decide which states there are."""
        options = dict(state_dtype="int8", ema_decay=0.5) | options
        options |= {"momentum": 0.5} if name == "SGD" else {}
        optimizer = getattr(ours, name)(model.parameters(), device="cpu", **options)
        if not option.startswith("flatten"):
            optimizer.set_mask(model[1].weight, torch.rand(64, 64) > 0.5)
        return optimizer

    model, scale = network(64), schedules.LossScale(4, interval=2)
    options = EVERYTHING | dict(lr=schedules.cosine(0.1, 9), grad_scale=scale, seed=3)
    source = make(model, **options)
    train(model, source, range(3))
    twin, target = through_dcp(model, source, make, tmp_path, **{option: True})
    assert torch.equal(train(twin, target, range(3, 6)), train(model, source, range(3, 6)))
    assert (target.settings(), target.steps_taken) == (source.settings(), 6)


@pytest.mark.parametrize("lost", ["mask", "average"])
def test_state_that_a_distributed_checkpoint_would_skip_is_refused(tmp_path, lost):
    model = network()
    source = ours.Adam(model.parameters(), ema_decay=0.5 if lost == "average" else None)
    source.set_mask(model[1].weight, torch.eye(4) if lost == "mask" else None)
    train(model, source, [0])
    with pytest.raises(CheckpointError, match=rf"states \['{lost}'\]"):
        through_dcp(model, source, lambda twin: ours.Adam(twin.parameters()), tmp_path)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_where_its_iterator_was(duplicate):
    p = torch.zeros(1)
    p.grad, optimizer = torch.ones(1), ours.SGD([p], iter([1, 2, 4, 8, 16]), device="cpu")
    optimizer.step(), optimizer.step()
    q, twin = duplicate((p, optimizer))
    q.grad = torch.ones(1)
    twin.step(), twin.step()
    assert q.item() == -15


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_may_step_a_new_optimizer(compute):
    torch.compiler.reset()
    model, twin = network(), network()
    theirs = torch.optim.AdamW(twin.parameters(), 0.1)
    optimizer = ours.AdamW(model.parameters(), 0.1, max_grad_norm=1e9, ema_decay=0, device=compute)

    @torch.compile(backend="eager")
    def step(x):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        with optimizer.averaged():
            return model(x), optimizer.grad_norm, optimizer.state[model[0].weight]["step"]

    for count, x in enumerate(torch.randn(3, 2, 4), 1):
        theirs.zero_grad()
        twin(x).square().sum().backward()
        theirs.step()
        y, norm, steps = step(x)
        assert_close(y.detach(), twin(x).detach(), 1e-4)
        assert_close(norm, torch.nn.utils.get_total_norm([p.grad for p in twin.parameters()]), 1e-4)
        assert steps == count
