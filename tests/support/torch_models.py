"""Small torch models, and ways to compare them with what runs on the device."""

import numpy as np
import torch


class Made(torch.nn.Module):
    """Its forward pass is a function of itself and the inputs. Plain tensors become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def as_floats(x):
    if isinstance(x, torch.Tensor):
        return x.detach().to_dense().float().numpy()
    return np.asarray(x, np.float32)


def close(ours, theirs, name="", tolerance=1e-4):
    theirs = as_floats(theirs)
    scale = max(1e-2, np.abs(theirs).max(initial=0))
    np.testing.assert_allclose(as_floats(ours), theirs, 0, tolerance * scale, err_msg=name)


def same_gradients(ours, theirs, tolerance=1e-4):
    for p, (name, q) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None), name
        if q.grad is not None:
            close(p.grad, q.grad, name, tolerance)


def same_state(ours, theirs, tolerance=1e-4):
    state = ours.state_dict()
    assert [*state] == [*theirs.state_dict()]
    for name, values in theirs.state_dict().items():
        close(state[name], values, name, tolerance)
