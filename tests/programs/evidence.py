"""Watching what anygpu does with a program, so that agreement is known not to be vacuous."""

from __future__ import annotations

import wrapt

from anygpu.tensorflow.api.cluster_ops import IF, WHILE
from anygpu.tensorflow.control import lowering
from anygpu.tensorflow.execution import fallback
from anygpu.tensorflow.graph import rewrite
from anygpu.tensorflow.loading import startup
from anygpu.tensorflow.subgraphs import placement
from programs import labels

_INERT = {"_Arg", "_Retval", "Const", "Identity", "NoOp"}


class Watcher:
    def __init__(self):
        self.start()
        wrapt.wrap_function_wrapper(rewrite, "form_clusters", self._form_clusters)
        wrapt.wrap_function_wrapper(lowering, "_as_loop", self._loop)
        wrapt.wrap_function_wrapper(fallback, "run", self._fall_back)

    def start(self):
        self.found, self._in_clusters = set(), set()
        self._is_one_cluster = self._fell_back = False
        self._launches = _launches()

    def _form_clusters(self, original, _, arguments, keywords):
        if changed := original(*arguments, **keywords):
            nodes = [x for x in arguments[0].node if x.op not in _INERT]
            clusters = [x.attr["graph"].s for x in nodes if x.op == placement.CLUSTER_OP]
            self._is_one_cluster = len(nodes) == len(clusters) == 1
            for op, label in ((WHILE, labels.LOOP), (IF, labels.BRANCH)):
                if any(op.encode() in x for x in clusters):
                    self._in_clusters.add(label)
            if any(x.op == "Merge" for x in nodes):
                self.found.add(labels.EXECUTOR)
        return changed

    def _loop(self, original, _, arguments, keywords):
        results = original(*arguments, **keywords)
        self._in_clusters.add(labels.PRIMITIVE)
        return results

    def _fall_back(self, original, _, arguments, keywords):
        refusal = arguments[2]  # None for the int32 work that belongs on the host
        try:
            original(*arguments, **keywords)
        except Exception:
            self._fell_back = True
            raise
        if refusal:
            self._fell_back = True
            self.found.add(labels.FALLBACK)

    def note(self, call):
        """Only a function that is one cluster promises to leave variables alone when it fails."""
        if not self._is_one_cluster:
            call.spoiled.clear()
        elif call.error:
            self.found.add(labels.ATOMIC)
        if _launches() > self._launches and not self._fell_back:
            self.found |= {labels.KERNELS, *self._in_clusters}
            if call.error:
                self.found.add(labels.DEVICE_ERROR)
            elif any(name.startswith("gradient") for name in call.values):
                self.found.add(labels.GRADIENTS)
        self._fell_back, self._launches = False, _launches()


def _launches():
    return sum(device.launches for device in startup.plugin.devices.values())
