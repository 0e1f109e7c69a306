"""vkcompute.thinc against the installed Thinc, and inside spaCy."""

import inspect
import pickle
import sys

import numpy as np
import pytest
import thinc.api
from helpers import assert_close, normal, run

import vkcompute.thinc as ours

CASES = {
    "defaults": lambda: dict(learn_rate=0.01),
    "decay": lambda: dict(learn_rate=0.1, L2=0.5, grad_clip=0.0, use_averages=False),
    "L2": lambda: dict(learn_rate=0.1, L2=0.5, L2_is_weight_decay=False, grad_clip=2.0),
    "schedules": lambda: dict(
        learn_rate=thinc.api.compounding(0.1, 0.01, 0.9), L2=[0.0, 0.3], grad_clip=[5.0, 0.0, 0.5]
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", ["Adam", "RAdam", "SGD"])
def test_the_numbers_are_thincs(compute, name, case):
    def result(module, **device):
        more = {} if name == "SGD" or case == "defaults" else dict(eps=0.1, beta2=0.9)
        optimizer = getattr(module, name)(**CASES[case](), **more, **device)
        weights = {(1, "W"): normal((3, 5)), (2, "b"): normal(4)}
        for step in range(12):
            for key in list(weights)[: 1 + step % 2]:
                gradient = normal(weights[key].shape, step)
                weights[key], after = optimizer(key, weights[key], gradient, lr_scale=0.5)
                assert not after.any() and not gradient.any()
            optimizer.step_schedules()
        return optimizer, weights

    (optimizer, weights), (reference, expected) = result(ours, device=compute), result(thinc.api)
    assert optimizer.nr_update == reference.nr_update
    for key in expected:
        assert_close(weights[key], expected[key], 1e-4)
    for state in ("mom1", "mom2", "averages"):
        own, theirs = getattr(optimizer, state) or {}, getattr(reference, state) or {}
        assert own.keys() == theirs.keys()
        for key in theirs:
            assert_close(own[key], theirs[key], 1e-4)


@pytest.mark.parametrize("size", [0, 1e-7, 1e-6])
def test_a_small_limit_clips_as_in_thinc(compute, size):
    def result(optimizer):
        return optimizer((1, "W"), np.zeros(2, "f"), np.array([3, 4], "f") * size)[0]

    settings = dict(learn_rate=1.0, grad_clip=1e-6)
    assert_close(result(ours.SGD(**settings, device=compute)), result(thinc.api.SGD(**settings)))


@pytest.mark.parametrize("name", ["Adam", "RAdam", "SGD"])
def test_the_arguments_are_thincs(name):
    own, theirs = (inspect.signature(getattr(m, name)).parameters for m in (ours, thinc.api))
    assert {k: (p.default, p.kind) for k, p in own.items() if k != "device"} == {
        k: (p.default, p.kind) for k, p in theirs.items()
    }


def test_a_model_trains_and_uses_its_averages(compute):
    def predictions(optimizer):
        thinc.api.fix_random_seed(0)
        model, x = thinc.api.Linear(2, 3).initialize(), normal((8, 3))
        for _ in range(5):
            y, backprop = model.begin_update(x)
            backprop(y - x[:, :2])
            model.finish_update(optimizer)
            optimizer = pickle.loads(pickle.dumps(optimizer))
        with model.use_params(optimizer.averages):
            averaged = model.predict(x)
        return [averaged, model.predict(x)]

    assert_close(
        predictions(ours.Adam(0.1, device=compute)), predictions(thinc.api.Adam(0.1)), 1e-4
    )


def test_wrong_arguments_change_nothing():
    optimizer, w = ours.Adam(device="cpu"), np.ones(3, np.float32)
    for gradient in (np.ones(4, np.float32), np.ones(3), w):
        with pytest.raises((TypeError, ValueError), match=r"parameter \(0, 'W'\)"):
            optimizer((0, "W"), w, gradient)
    assert (w.tolist(), optimizer.nr_update) == ([1, 1, 1], {})
    with pytest.raises(ValueError, match="beta1"):
        ours.Adam(beta1=1.0, device="cpu")


SPACY = """
import spacy
from spacy.training import Example

nlp = spacy.blank("en", config={"training": {"optimizer": {"@optimizers": "vkcompute.Adam.v1"}}})
model = {"@architectures": "spacy.TextCatBOW.v3", "exclusive_classes": True, "ngram_size": 1,
         "no_output_layer": False, "length": 4096}
nlp.add_pipe("textcat", config={"model": model})
texts = {"a warm sunny day": 1, "warm and bright": 1, "a cold wet day": 0, "cold and dark": 0}
examples = [Example.from_dict(nlp.make_doc(text), {"cats": {"GOOD": good, "BAD": 1 - good}})
            for text, good in texts.items()]
optimizer = nlp.initialize(lambda: examples)
optimizer.learn_rate = 0.1
for _ in range(20):
    nlp.update(examples, sgd=optimizer)
    optimizer.step_schedules()
print(nlp("so warm").cats["GOOD"], nlp("so cold").cats["BAD"], optimizer.compute.stats().dispatches)
"""


@pytest.mark.slow
@pytest.mark.any_driver
def test_one_line_of_a_spacy_config_switches_over(gpu):
    good, bad, dispatches = run(
        sys.executable, "-c", SPACY, VKCOMPUTE_DEVICE=gpu.device
    ).stdout.split()
    assert min(float(good), float(bad)) > 0.8 and int(dispatches) >= 40
