import numpy as np

from vkcompute._base.identities import identities


def test_they_are_the_ids_on_this_python():
    for items in ([], [None], [object(), np.ones(2), "text"] * 400):
        assert np.frombuffer(identities(items), np.uintp).tolist() == [*map(id, items)]
