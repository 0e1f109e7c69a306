"""Convert the samples of torch's own op_db, and compare values and gradients with torch's.

As a program it runs them all, or those of the operations named, and prints the share that agrees.
"""

import argparse
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import torch

import vkcompute as vkc
from vkcompute._base.nests import leaves_of
from vkcompute.torch import convert

with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

AGREES, REFUSED, WRONG = "agree", "refused", "WRONG"
# Their values are random or undefined, so there is nothing to compare.
UNPREDICTABLE = """rand dropout empty bernoulli multinomial normal uniform cauchy exponential
    geometric rrelu fractional resize multi_head""".split()  # noqa: SIM905
OPERATIONS = {
    op.full_name: op
    for op in op_db
    if not any(word in op.name.replace("normalize", "") for word in UNPREDICTABLE)
}


class Sample(torch.nn.Module):
    """Its tensors are its weights and buffers."""

    def __init__(self, function, sample):
        super().__init__()
        self.op, self.description = function, sample.summary()
        self.nest, self.names = [[sample.input, *sample.args], sample.kwargs], {}
        for x in leaves_of(self.nest):
            if isinstance(x, torch.Tensor):
                name = self.names[id(x)] = f"x{len(self.names)}_"
                if x.requires_grad:
                    setattr(self, name, torch.nn.Parameter(x.detach().clone()))
                else:
                    self.register_buffer(name, x.clone())

    def filled_in(self, x):
        if type(x) in (list, tuple):
            return type(x)(map(self.filled_in, x))
        if type(x) is dict:
            return {key: self.filled_in(item) for key, item in x.items()}
        return getattr(self, self.names[id(x)]) if isinstance(x, torch.Tensor) else x

    def forward(self):
        args, kwargs = self.filled_in(self.nest)
        return [*leaves_of(self.op(*args, **kwargs))]


def written_to_a_copy(function, x, *args, **kwargs):
    function(x := x.clone(), *args, **kwargs)
    return x


def samples_of(name, dtype=torch.float32, most=None, in_place=False):
    op, supported = OPERATIONS[name], OPERATIONS[name].supported_dtypes("cpu")
    dtype = dtype if dtype in supported else torch.int64
    if dtype not in supported or name.startswith("jiterator"):  # Those need CUDA.
        return []
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and dtype.is_floating_point
    found = [*op.sample_inputs("cpu", dtype, requires_grad=has_gradient)]
    found = [sample for sample in found if not sample.kwargs.get("dropout_p")]
    function = op.op
    if in_place:
        found = [x for x in found if op.inplace_variant and not x.broadcasts_input]
        function = partial(written_to_a_copy, op.inplace_variant)
    spread = islice(found[::-1], 0, None, -(-len(found) // (most or len(found) or 1)) or 1)
    # A weight is a copy, and so has nothing beyond its own elements.
    return [Sample(function, x) for x in spread if x.kwargs.get("storage_offset") != 10]


def assert_close(ours, theirs, tolerance=2e-4):
    theirs = torch.as_tensor(theirs).detach()
    assert np.shape(ours) == theirs.shape, f"the shape is {np.shape(ours)}, not {theirs.shape}"
    assert (np.asarray(ours).dtype.kind in "iub") != theirs.is_floating_point(), "the type differs"
    theirs = theirs.double().numpy()
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1.0)
    np.testing.assert_allclose(
        np.asarray(ours).astype(float), theirs, tolerance, tolerance * scale / 10
    )


def compare(sample, converted, results):
    ours, theirs, rng = [], [], np.random.default_rng(0)
    for x, expected in zip(results, sample(), strict=True):
        if expected is not None:
            assert_close(x, expected)
        if getattr(expected, "requires_grad", False):
            weights = np.asarray(rng.standard_normal(x.shape), np.float32)
            theirs.append((expected * torch.tensor(weights)).sum())
            ours += [(x * weights).sum()] * x.requires_grad
    for terms in (ours, theirs):
        if terms:
            sum(terms[1:], terms[0]).backward()
    # torch rounds the gradient of a 16-bit result, and we do not.
    tolerance = (
        1e-2 if any(getattr(x, "dtype", np.dtype(int)).itemsize == 2 for x in results) else 2e-4
    )
    for p, q in zip(sample.parameters(), converted.parameters(), strict=True):
        expected = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        actual = np.zeros(p.shape) if q.grad is None else np.asarray(q.grad)
        # Where torch's gradient is NaN, there is no right one.
        assert_close(np.where(expected.isnan(), np.nan, actual), expected, tolerance)


def raised_by_us(error):
    frame = error.__traceback__
    while frame.tb_next:
        frame = frame.tb_next
    code = frame.tb_frame.f_code
    with open(code.co_filename, encoding="utf-8") as source:
        is_raise = source.readlines()[frame.tb_lineno - 1].lstrip().startswith("raise ")
    return is_raise and code.co_filename.startswith(vkc.__path__[0])


def outcomes(samples, compute):
    """Yields each sample, what came of it, and the error if there was one."""
    for sample in samples:
        try:
            model, again = (convert(sample, compute) for _ in range(2))
            try:
                compare(sample, model, model())
            except AssertionError:  # Where terms cancel, torch's float32 may be further off.
                sample.zero_grad()
                compare(sample.double(), again, again())
            yield sample, AGREES, None
        except Exception as error:  # noqa: BLE001
            yield sample, REFUSED if raised_by_us(error) else WRONG, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=OPERATIONS)
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32", choices=["float32", "int64", "bool"])
    parser.add_argument("--most", type=int, help="samples of each operation")
    arguments, counts = parser.parse_args(), {}
    compute = vkc.Compute(arguments.device)
    warnings.simplefilter("ignore")
    for name in arguments.names:
        samples = samples_of(name, getattr(torch, arguments.dtype), arguments.most)
        found = [*outcomes(samples, compute)] if samples else []
        counts[name] = Counter(kind for _, kind, _ in found)
        print(name, dict(counts[name]), flush=True)
        for kind, (sample, error) in {k: (x, error) for x, k, error in found if error}.items():
            words = " ".join(f"{type(error).__name__}: {error}".split())
            print(f"    {kind}: {words[:200]}\n        {sample.description[:250]}")
    supported = [own for own in counts.values() if own[AGREES] or own[WRONG]]
    print(f"{len(supported)} of {len(counts)} operations run. Of their samples:")
    total = sum(supported, Counter())
    for kind, count in total.items():
        print(f"  {count} {kind} ({count / total.total():.1%})")
    return total[WRONG] > 0


if __name__ == "__main__":
    raise SystemExit(main())
