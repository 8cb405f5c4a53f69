"""For tests of a speed patch's own effect. All others pass with ANYGPU_SPEED_PATCHES=0 too."""

from __future__ import annotations

import contextlib
from unittest import mock

import pytest

from anygpu.settings import settings
from anygpu.tensorflow.loading import startup

needs_speed_patches = pytest.mark.skipif(
    not settings().speed_patches, reason="the speed patches are off"
)


@contextlib.contextmanager
def without(*names):
    """TensorFlow's and Keras's own code, in place of these patches."""
    with contextlib.ExitStack() as stack:
        for name in names if settings().speed_patches else ():
            for owner, attribute, original, _ in startup.status.patches.replaced[name]:
                stack.enter_context(mock.patch.object(owner, attribute, original))
        yield
