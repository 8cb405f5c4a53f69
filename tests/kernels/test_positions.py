"""Values that are computed from an element's position."""

from __future__ import annotations

import numpy as np
import pytest
from graphs import assert_same, computed, whole

from anygpu.ir import compose


@pytest.mark.parametrize("profile", ["cpu8", "cpu16", "gfx803"])
@pytest.mark.parametrize("block", [16, 48, 5])
def test_a_position_that_a_whole_vector_may_share(device_as, profile, block):
    def function(x):
        return [x + compose.from_position(x.shape, lambda k: k // block, x.dtype)]

    x = whole(4800)
    expected = x + (np.arange(x.size) // block).astype(x.dtype)
    assert_same(computed(device_as(profile), function, x), [expected])
