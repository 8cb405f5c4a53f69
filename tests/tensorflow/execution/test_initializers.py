"""The kernels that fill Keras's new variables are built together, and are those that it needs."""

import shutil

from anygpu.settings import settings

SCRIPT = """
    import keras
    from anygpu.runtime.builds import Builder

    begun, asked = [], set()
    begin_together, handles = Builder.begin_together, Builder.handles
    Builder.begin_together = lambda self, x: begun.extend(x) or begin_together(self, x)
    Builder.handles = lambda self, x: asked.update(y.name for y in x) or handles(self, x)
    layers = keras.layers.LSTM(16), keras.layers.Dense(24)
    keras.Sequential([keras.Input([5, 12]), *layers]).compile("sgd", "mse")
    print(len(asked), len(begun), sorted(asked ^ {x.name for x in begun}))
"""


def test_the_first_process_foresees_them_and_the_next_has_no_need(device, python, tmp_path):
    shutil.copytree(settings().cache_dir / "drivers", tmp_path / "cache/drivers")
    first, second = (
        python(SCRIPT, ANYGPU_CACHE_DIR=tmp_path / "cache", ANYGPU_STRICT=0).stdout.split(None, 2)
        for _ in range(2)
    )
    assert int(first[0]) > 10 and first[2] == "[]\n"
    assert second[:2] == [first[0], "0"]
