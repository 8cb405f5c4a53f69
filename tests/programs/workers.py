"""Long-lived processes that run programs. One that crashes or hangs is reported and replaced."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from programs.outcomes import Outcome

STOCK, CPU = "stock", "cpu"  # any other name is a GPU's profile
_LIFETIME = 400  # programs; TensorFlow keeps something of every graph
_START_SECONDS = 300


class Worker:
    def __init__(self, name: str, patience: float) -> None:
        """`patience` is the seconds after which a program counts as hung."""
        self.name, self._patience, self._process = name, patience, None

    def start(self) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._folder, self._served = tempfile.TemporaryDirectory(), 0
            self._log = Path(self._folder.name, "log")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self.name, theirs, self._log))
            self._process.start()
            theirs.close()

    def send(self, text: str) -> None:
        self.start()
        if not self._served and (outcome := self._answer(_START_SECONDS)).death:
            raise RuntimeError(f"the {self.name} worker did not start; {outcome.death}")
        self._served += 1
        try:
            self._pipe.send(text)
        except OSError:  # it died after its last answer, which `receive` reports
            return

    def receive(self) -> Outcome:
        outcome = self._answer(self._patience)
        if self._served >= _LIFETIME:
            self.close()
        return outcome

    def _answer(self, seconds: float) -> Outcome:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            death = f"hang: no answer in {seconds:g} s"
        except (EOFError, OSError):
            self._process.join(10)
            death = f"crash: status {self._process.exitcode}"
        log = self._log.read_text(errors="replace")[-1500:] if self._log.exists() else ""
        self.close()
        return Outcome(death=f"{death}\n{log}")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._folder.cleanup()
            self._process = None


def _serve(name, pipe, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    for variable in ("ANYGPU_PROFILE", "ANYGPU_STRICT"):
        os.environ.pop(variable, None)
    os.environ["ANYGPU_VISIBLE_DEVICES"] = "-1" if name == STOCK else "cpu"
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # its kernels raise other errors
    os.environ["ANYGPU_CACHE_LIMIT"] = "0"  # few kernels come again
    if name not in (STOCK, CPU):
        os.environ["ANYGPU_PROFILE"] = name

    import tensorflow as tf

    from programs.harness import Run

    assert bool(tf.config.list_logical_devices("GPU")) == (name != STOCK), "wrong devices"
    watcher = None
    if name == STOCK:
        assert "anygpu.tensorflow.patches" not in sys.modules, "the reference is not stock"
    else:
        from programs.evidence import Watcher

        watcher = Watcher()
    pipe.send(Outcome())
    while True:
        run, calls = Run(pipe.recv()), []
        if watcher:
            watcher.start()
        for call in run.calls():
            calls.append(call)
            if watcher:
                watcher.note(call)
        pipe.send(Outcome([*calls, run.earlier_tensors()], watcher.found if watcher else set()))
