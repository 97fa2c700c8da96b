from structio.torch_private.tripwire import Tripwire


def test_tripwire_whose_making_was_interrupted_is_not_set():
    assert not Tripwire.__new__(Tripwire).is_set()
