"""The bounded cache, against `functools.lru_cache`."""

from __future__ import annotations

import functools

from hypothesis import given
from hypothesis import strategies as st

from anygpu.caching import LruCache


@given(st.integers(1, 5), st.lists(st.integers(0, 7)))
def test_it_misses_where_the_standard_cache_does(limit, keys):
    cache, misses, expected = LruCache(limit), [], []
    reference = functools.lru_cache(limit)(expected.append)
    for key in keys:
        reference(key)
        assert cache.get(key, lambda key=key: misses.append(key) or -key) == -key
        assert len(cache) <= limit
    assert misses == expected
