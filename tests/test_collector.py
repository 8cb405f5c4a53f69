"""The garbage collector is left as it was found."""

import gc

import pytest

from anygpu import collector


def test_it_runs_again_after_an_error():
    with pytest.raises(KeyError), collector.paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_it_stays_off_for_whoever_had_turned_it_off():
    with collector.paused():
        with collector.paused():
            pass
        assert not gc.isenabled()
