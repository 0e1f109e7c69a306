"""The fused operations of a transformer, against torch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from autodiff import agrees, assert_near
from helpers import counted, normal, slow
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import SHAPES

from vkcompute import nn, ops

widths = st.one_of(st.integers(1, 70), st.sampled_from([64, 256, 1030]))
few = settings(max_examples=4)


def with_parameters(layer):
    def call(x, *parameters):
        vars(layer).update(zip(("weight", "bias"), parameters, strict=False))
        return layer(x)

    return call


def norms_agree(compute, rows, width):
    x, weight, bias = 3 + normal((*rows, width)), normal(width, 1), normal(width, 2)
    eps = 0.1  # With a smaller one, a row of two has gradients that are all rounding error.
    layer, theirs = nn.LayerNorm(width, eps), lambda x, *p: F.layer_norm(x, [width], *p, eps=eps)
    agrees(compute, with_parameters(layer), theirs, x, weight, bias)
    layer, theirs = nn.RMSNorm(width, eps), lambda x, w: F.rms_norm(x, [width], w, eps)
    agrees(compute, with_parameters(layer), theirs, x, weight)


@pytest.mark.with_card(slow=True)
@few
@given(st.lists(st.integers(1, 20), max_size=2), widths)
def test_norms_of_any_shape(compute, rows, width):
    norms_agree(compute, rows, width)


@pytest.mark.slow
@pytest.mark.with_card
def test_norms_of_many_rows_of_long_ones_and_with_no_parameters(compute):
    for rows, width in [([5000], 12), ([2], 70_000), ([1], 2**18 + 4)]:
        norms_agree(compute, rows, width)
    for name in ("LayerNorm", "RMSNorm"):
        ours, theirs = (getattr(m, name)((3, 5), 1e-5, False) for m in (nn, torch.nn))
        agrees(compute, lambda x, f=ours: f(x.T), lambda x, f=theirs: f(x.T), normal((5, 3)))


@pytest.mark.with_card(slow=True)
@few
@given(st.lists(st.integers(1, 5), max_size=4), widths, st.sampled_from(["softmax", "log_softmax"]))
def test_softmax_of_any_shape_and_of_views(compute, rows, width, name):
    def of_a_view(function):
        return lambda x: function(x.swapaxes(0, -2)[..., 1:], -1)

    x = 5 * normal((2, *rows, width + 1))
    agrees(compute, of_a_view(getattr(nn, name)), of_a_view(getattr(F, name)), x)


@pytest.mark.parametrize("shape", ["real", slow("discrete")])
def test_a_norm_is_one_dispatch_forward_and_at_most_three_back(narrowed, description, shape):
    gpu = narrowed(**SHAPES[shape](description))
    x, g = gpu.array(normal((8, 600, 96)), requires_grad=True), gpu.ones((8, 600, 96))
    for layer in (nn.LayerNorm(96), nn.RMSNorm(96), nn.Softmax()):
        results, x.grad = [], None
        layer.to(gpu)
        assert counted(gpu, lambda f=layer, r=results: r.append(f(x))).dispatches == 1
        assert counted(gpu, lambda r=results: r[0].backward(g)).dispatches <= 3


@pytest.mark.with_card
def test_16_bit_operands_are_read_where_they_lie(compute):
    layer, theirs = nn.LayerNorm(40), torch.nn.LayerNorm(40).double()
    state = {name: normal(40, i).astype("f2") for i, name in enumerate(("weight", "bias"))}
    layer.to(compute).astype(np.float16).load_state_dict(state)
    theirs.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    x = normal((17, 40)).astype(np.float16)
    assert_near(layer(compute.array(x)), theirs(torch.tensor(x).double()))
    assert_near(nn.softmax(compute.array(x)), torch.tensor(x).double().softmax(-1))


def test_an_embeddings_gradient_takes_the_same_dispatches_for_any_number_of_tokens(gpu):
    def dispatches(count):
        table, rng = gpu.array(normal((500, 6)), requires_grad=True), np.random.default_rng(0)
        tokens, g = rng.integers(500, size=count) * rng.integers(2, size=count), normal((count, 6))
        rows, expected = table[tokens], np.zeros((500, 6))
        work = counted(gpu, lambda: rows.backward(g))
        np.add.at(expected, tokens, g)
        assert_near(table.grad, expected)
        return work.dispatches

    assert dispatches(10) == dispatches(140_000)


def their_rope(x, cos, sin):
    if cos.shape[-1] != x.shape[-1]:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.with_card(slow=True)
@few
@given(st.integers(1, 9), st.sampled_from([2, 6, 8, 12, 64, 260]), st.booleans())
def test_rotary_positions(compute, length, size, half_tables):
    x = normal((2, length, 3, size))
    cos, sin = (normal((length, size // (1 + half_tables)), i) for i in (1, 2))
    functions = (lambda x, *t, f=f: f(x.swapaxes(1, 2), *t) for f in (nn.rope, their_rope))
    agrees(compute, *functions, x, cos, sin)


@pytest.mark.with_card(slow=True)
def test_silu_and_its_gated_form(compute):
    x = np.append(4 * normal(50), [-100, 0, 100]).astype(np.float32)
    agrees(compute, nn.SiLU(), F.silu, x)
    agrees(compute, nn.swiglu, lambda gate, up: F.silu(gate) * up, x, normal((2, 53), 1))


@pytest.mark.with_card(slow=True)
@few
@given(
    st.sampled_from([3, 40, 5000]),
    st.sampled_from([0.0, 0.1, 1.0]),
    st.booleans(),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([-100, 1]),
)
def test_cross_entropy_with_smoothing_and_weights(
    compute, classes, smoothing, weighted, reduction, ignored
):
    labels, weight = np.array([0, ignored, 2, 2, classes - 1]), 0.1 + abs(normal(classes, 1))
    options = dict(label_smoothing=smoothing, reduction=reduction, ignore_index=ignored)
    agrees(
        compute,
        lambda x, y: nn.cross_entropy(x, y, weight=weight if weighted else None, **options),
        lambda x, y: F.cross_entropy(
            x, y, torch.tensor(weight).double() if weighted else None, **options
        ),
        3 * normal((5, classes)),
        labels,
    )


@pytest.mark.with_card(slow=True)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_binary_cross_entropy(compute, reduction):
    x, target = 6 * normal((9, 4)), np.random.default_rng(0).random((9, 4), np.float32)
    x[0], target[0] = [-200, 200, -20, 20], [1, 0, 0, 1]
    ours, theirs = nn.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits
    agrees(
        compute, *(lambda *x, f=f: f(*x, reduction=reduction) for f in (ours, theirs)), x, target
    )
    weights = dict(weight=abs(normal((9, 1))), pos_weight=abs(normal(4, 1)))
    tensors = {name: torch.tensor(w).double() for name, w in weights.items()}
    agrees(compute, lambda *x: ours(*x, **weights), lambda *x: theirs(*x, **tensors), x, target)
    tiny = ours(compute.array(x[0, 2:]), target[0, 2:], reduction="none")
    np.testing.assert_allclose(tiny, np.exp(-20), 1e-5)


@pytest.mark.with_card
@pytest.mark.parametrize(("rows", "reduction"), [(3, "sum"), (150, "mean")])
def test_linear_cross_entropy_with_a_tied_weight(compute, rows, reduction):
    tokens, labels = np.random.default_rng(0).integers(37, size=(2, 2, rows))
    labels[0, ::3] = -100

    def ours(table, tokens, labels):
        return 3 * nn.linear_cross_entropy(table[tokens], table, labels, reduction=reduction)

    def theirs(table, tokens, labels):
        return 3 * F.cross_entropy((table[tokens] @ table.T).mT, labels, reduction=reduction)

    agrees(compute, ours, theirs, normal((37, 12)), tokens, labels)


@pytest.mark.with_card
@pytest.mark.parametrize("rows", [3, 150])
def test_linear_cross_entropy_with_a_low_rank_change(compute, rows):
    labels = np.random.default_rng(0).integers(37, size=(2, rows))
    labels[0, ::3] = -100

    def ours(x, table, down, up, labels):
        return nn.linear_cross_entropy(x, table, labels, low_rank=(down, up, 0.5))

    def theirs(x, table, down, up, labels):
        return F.cross_entropy((x @ (table.T + 0.5 * down @ up)).mT, labels)

    shapes = (2, rows, 12), (37, 12), (12, 3), (3, 37)
    agrees(compute, ours, theirs, *(normal(shape, i) for i, shape in enumerate(shapes)), labels)


@pytest.mark.with_card(slow=True)
@pytest.mark.parametrize("kept", [0.0, 0.1, 0.6])
def test_ignored_labels_get_no_logits(compute, kept):
    """Their rows are NaN in all tiles but the one that also has the last targets."""
    rng, count = np.random.default_rng(0), 400
    labels = np.where(rng.random(count) < kept, rng.integers(37, size=count), -100)
    hidden, weight = normal((count, 12)), normal((37, 12), 1)
    ours = [compute.array(x, requires_grad=True) for x in (hidden, weight)]
    theirs = [torch.tensor(x).double().requires_grad_() for x in (hidden, weight)]
    ours[0].detach()[np.flatnonzero(labels < 0)[:100]] = np.nan  # These come last.
    loss = nn.linear_cross_entropy(*ours, labels, reduction="sum")
    expected = F.cross_entropy(theirs[0] @ theirs[1].T, torch.tensor(labels), reduction="sum")
    loss.backward(), expected.backward()
    for pair in [(loss, expected), *((x.grad, y.grad) for x, y in zip(ours, theirs, strict=True))]:
        assert_near(*pair)


def test_both_gradients_of_swiglu_take_one_dispatch(gpu):
    gate, up = (gpu.array(normal((3, 5, 12), i), requires_grad=True) for i in range(2))
    y, g = nn.swiglu(gate * 2, up * 2), gpu.ones((3, 5, 12))
    with gpu.profile() as times:
        y.backward(g)
    assert {name: x.dispatches for name, x in times.items() if "elem" not in name} == {
        "swiglu-gradient": 1
    }
    assert times["elementwise"].dispatches == 2  # those of the factors of 2


def test_linear_cross_entropy_holds_a_piece_of_the_logits_and_no_frozen_gradient(compute):
    hidden, weight = compute.array(normal((2048, 4)), requires_grad=True), compute.zeros((1000, 4))
    compute.reset_peak()
    work = counted(compute, lambda: nn.linear_cross_entropy(hidden, weight, [0] * 2048).backward())
    assert work.peak_bytes < 0.3 * 2048 * 1000 * 4
    hidden.grad = None
    loss = nn.linear_cross_entropy(hidden, weight + 1, [-100] * 2048)
    loss.backward()
    assert np.isnan(float(loss))
    assert not hidden.grad.numpy().any()


def test_products_add_residuals_and_gradients_in_their_own_pass(gpu):
    def branches(multiply):
        return lambda x, a, b: multiply(x, a, multiply(x, b, x))

    inputs = normal((2, 5, 8)), normal((8, 8), 1), normal((8, 8), 2)
    agrees(gpu, branches(ops.matmul), branches(lambda a, b, c: a @ b + c), *inputs)
    for x in (inputs[0], inputs[0][0, 0]):
        agrees(
            gpu,
            lambda x, a, bias: ops.matmul(nn.LayerNorm(8, 1e-5, False)(x), a, bias, residual=x),
            lambda x, a, bias: F.layer_norm(x, [8]) @ a + bias + x,
            *(x, inputs[1], normal(8, 3)),
        )
    x, a, b = (gpu.array(z, requires_grad=True) for z in inputs)
    g = gpu.ones(x.shape)
    assert counted(gpu, lambda: ops.matmul(x, a, x @ b).backward(g)).dispatches <= 7


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["least limits", "tiny and discrete", "4 workgroups"])
def test_operands_beyond_a_binding_or_a_dispatch(narrowed, description, shape):
    gpu = narrowed(**SHAPES[shape](description))
    norms_agree(gpu, [170], 50)
    agrees(
        gpu,
        lambda x, a, bias: ops.matmul(nn.LayerNorm(36, 1e-5, False)(x), a, bias, residual=x),
        lambda x, a, bias: F.layer_norm(x, [36]) @ a + bias + x,
        *(normal((170, 36)), normal((36, 36), 1), normal(36, 2)),
    )
    agrees(gpu, nn.rope, their_rope, normal((3, 90, 20)), normal((90, 20), 1), normal((90, 20), 2))


@pytest.mark.slow
def test_views_that_reach_beyond_a_binding(narrowed, description):
    gpu = narrowed(**SHAPES["tiny and discrete"](description))
    attentions = nn.scaled_dot_product_attention, F.scaled_dot_product_attention
    mask, x = normal((32, 32), 1), normal((8, 1, 32, 4))
    masks = gpu.array(mask), torch.tensor(mask).double()
    agrees(
        gpu,
        *(lambda x, f=f, m=m: f(x, x, x, m.T) for f, m in zip(attentions, masks, strict=True)),
        x,
    )
    agrees(
        gpu,
        lambda x, first: ops.concatenate([first, attentions[0](x, x, x)], 2),
        lambda x, first: torch.cat([first, attentions[1](x, x, x)], 2),
        *(x[:1], normal((1, 1, 1024, 4))),
    )
    agrees(gpu, nn.rope, their_rope, normal((128, 64)), normal((128, 32), 1), normal((128, 32), 2))


@pytest.mark.no_shader
def test_wrong_arguments_are_named(compute):
    x, attend = compute.ones((2, 4, 3, 8)), nn.scaled_dot_product_attention
    for call, error, message in [
        (lambda: attend(x, x[:, :3], x[:, :3]), ValueError, "4 query heads cannot share 3"),
        (lambda: attend(x, x[..., :4], x), ValueError, "the query's size"),
        (lambda: attend(x, x[:, :2], x), ValueError, "as many key heads as value heads"),
        (lambda: nn.rope(x, x[0, 0, :2], x[0, 0, :2]), ValueError, "cos and sin of shapes"),
        (lambda: attend(x, x[0], x), ValueError, "same number of axes"),
        (lambda: attend(x, x, x, np.ones((2, 3), bool)), ValueError, "mask of shape"),
        (lambda: attend(x, x, x, np.ones((3, 3), int)), TypeError, "mask != 0"),
        (lambda: attend(x, x, x, dropout_p=2), ValueError, "dropout_p"),
        (lambda: nn.rope(x[..., :3], x, x), ValueError, "even size"),
        (lambda: nn.rope(x, x[..., :3], x[..., :3]), ValueError, "do not fit"),
        (lambda: nn.cross_entropy(x[0, 0], [0] * 3, weight=[1.0]), ValueError, "each of 8 classes"),
        (lambda: nn.linear_cross_entropy(x[0, 0], x[0, 0], [0, 1]), ValueError, "does not fit"),
        (lambda: nn.linear_cross_entropy(x[0, 0], x[0, 0], [0, 1, 3]), IndexError, "label 3"),
        (lambda: nn.binary_cross_entropy_with_logits(x, x[0]), ValueError, "the target"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.any_driver
@pytest.mark.parametrize("classes", [120, 128])
def test_a_row_of_logits_across_two_blocks_stays_one_row(narrowed, description, classes):
    gpu = narrowed(**SHAPES["tiny ranges"](description))
    for rows in range(8, 20):
        labels = np.arange(rows)
        agrees(
            gpu,
            lambda x, labels=labels: nn.cross_entropy(x, labels),
            lambda x, labels=labels: F.cross_entropy(x, torch.tensor(labels)),
            normal((rows, classes)),
        )


@pytest.mark.parametrize(("rows", "softcap"), [(9, None), (150, 2.0)])
def test_a_loss_for_each_token(compute, rows, softcap):
    labels = np.random.default_rng(0).integers(-9, 30, (2, rows))
    labels[labels < 0] = -100

    def ours(hidden, weight, down, up):
        options = dict(reduction="none", softcap=softcap, low_rank=(down, up, 0.5))
        return nn.linear_cross_entropy(hidden, weight, labels, **options)

    def theirs(hidden, weight, down, up):
        logits = hidden @ (weight.T + 0.5 * down @ up)
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        return F.cross_entropy(logits.mT, torch.tensor(labels), reduction="none")

    shapes = (2, rows, 8), (30, 8), (8, 2), (2, 30)
    agrees(compute, ours, theirs, *(normal(shape, i) for i, shape in enumerate(shapes)))


@pytest.mark.parametrize("shape", [(1, 300), (2, 20, 5000)])
def test_a_gated_product_with_and_without_gradients(compute, shape):
    inputs = normal(shape) / 20, normal((shape[-1], 9), 1), normal((*shape[:-1], 9), 2)
    ours = lambda x, w, gate: ops.matmul(x, w, gate=gate)  # noqa: E731
    theirs = lambda x, w, gate: F.silu(gate) * (x @ w)  # noqa: E731
    agrees(compute, ours, theirs, *inputs)
    with nn.no_grad():
        assert_near(ours(*map(compute.array, inputs)), theirs(*map(torch.tensor, inputs)))
