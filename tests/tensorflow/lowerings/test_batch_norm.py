from __future__ import annotations

import numpy as np
import tensorflow as tf
from op_table.data import floats


def test_the_variance_is_accurate_when_the_mean_is_large(gpu):
    """In float32, the mean of squares less the squared mean would be off by several times."""
    x, ones = floats(4, 9, 9, 19) + 10_000, np.ones(19, np.float32)
    with tf.device(gpu):
        variance = tf.raw_ops.FusedBatchNormV3(
            x=x, scale=ones, offset=ones, mean=[], variance=[]
        ).batch_variance
    np.testing.assert_allclose(variance, x.astype(float).var((0, 1, 2), ddof=1), rtol=1e-3)
