"""How `many_primitives.step` was made, by commit 29264cd. Never write that file again.

ANYGPU_VISIBLE_DEVICES=cpu ANYGPU_SAVE_STEPS=FOLDER python write.py; it is the last file there.
"""

import numpy as np
import tensorflow as tf

weights = tf.Variable(np.linspace(-0.5, 0.5, 16, dtype=np.float32).reshape(4, 4))
SIGNATURE = [
    tf.TensorSpec([None, 3, 4]),
    tf.TensorSpec([3, 16, 16, 48]),
    tf.TensorSpec([3, 3, 48, 48]),
    tf.TensorSpec([7], tf.int32),
    tf.TensorSpec([7, 5]),
    tf.TensorSpec([2], tf.int32),
]


@tf.function(input_signature=SIGNATURE)
def step(sequence, images, filters, keys, rows, seed):
    states = tf.scan(lambda h, x: tf.tanh(x + h @ weights), sequence, tf.zeros([3, 4]))
    results = [
        states,
        tf.reduce_max(tf.nn.conv2d(images, filters, 1, "SAME"), [1, 2]),
        tf.math.unsorted_segment_sum(rows, keys, 6),
        tf.gather(tf.cumsum(rows, 1), keys) * [1.0, 2.0, 3.0, 5.0, 7.0],
        tf.concat([tf.sort(rows), tf.cast(tf.cast(rows, tf.float16), tf.float32)], 1),
        tf.random.stateless_uniform([9], seed),
    ]
    weights.assign_sub(0.25 * tf.matmul(states[-1], states[-1], transpose_a=True))
    return results


normal = np.random.default_rng(0).standard_normal
for length in (5, 8):  # the second makes the length symbolic
    floats = [normal([length, 3, 4], np.float32)]
    floats += [normal(x.shape, np.float32) for x in SIGNATURE[1:3]]
    step(*floats, np.arange(7, dtype=np.int32) % 6, normal([7, 5], np.float32), np.int32([3, 11]))
with tf.device("/CPU:0"):
    print(tf.random.stateless_uniform([9], [3, 11]).numpy().tolist())
