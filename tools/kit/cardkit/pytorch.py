"""The parts that run PyTorch: the same cases on the same inputs, and models of the same shapes."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from anygpu.analysis.cases.case import Case
from anygpu.runtime.devices.discovery import words_of
from anygpu.settings import settings
from cardkit import kernels as shared
from cardkit.manifest import Manifest, Step
from cardkit.report import item_name
from cardkit.supervisor import Result
from cardkit.worker import Items, Skipped

if not TYPE_CHECKING and not importlib.util.find_spec("torch"):
    raise Skipped("PyTorch is not installed")

import torch

import torch_models
from cardkit import pytorch_cases

_PRECISIONS = ("float32", "tf32", "float16")


def _device() -> torch.device:
    """The kind that anygpu's side has. ROCm's build calls its GPUs "cuda" too."""
    if words_of(settings().visible_devices or "")[:1] == ["cpu"]:
        return torch.device("cpu")
    for kind in ("cuda", "xpu"):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return torch.device(kind)
    raise Skipped(f"PyTorch {torch.__version__} finds no GPU")


def _facts(device: torch.device) -> Result:
    name = "the CPU" if device.type == "cpu" else getattr(torch, device.type).get_device_name()
    return {"status": "passed", "version": str(torch.__version__), "device": name}


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def _configure(device: torch.device, precision: str) -> None:
    """By default PyTorch's float32 convolutions and LSTMs use TF32, and its products do not."""
    is_nvidia = device.type == "cuda" and torch.version.cuda
    if precision == "tf32" and not (is_nvidia and torch.cuda.get_device_capability() >= (8, 0)):
        raise Skipped("the device has no TF32")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    # oneDNN has no float16 LSTM for most processors, and PyTorch calls it regardless.
    torch.backends.mkldnn.enabled = precision != "float16" or device.type != "cpu"


def kernels() -> Items:
    device, manifest = _device(), Manifest.read()

    def run(case: Case, precision: str) -> Result:
        _configure(device, precision)
        arrays, dtype = case.arrays(), torch.float16 if precision == "float16" else torch.float32
        launch = pytorch_cases.prepare(case, [torch.tensor(x).to(device, dtype) for x in arrays])
        results: Sequence[torch.Tensor] = launch()
        found = [x.detach().float().cpu().numpy() for x in results]
        if fault := shared.fault_in(found, case, arrays, precision):
            return {"status": "failed", "reason": fault}
        return shared.timed(launch, functools.partial(_finish, device), manifest)

    items: dict[str, Callable[[], Result]] = {"facts": functools.partial(_facts, device)}
    return items | {
        item_name(case.name, precision): functools.partial(run, case, precision)
        for precision in _PRECISIONS
        for case in shared.chosen(manifest)
    }


def training_steps() -> Items:
    device, manifest = _device(), Manifest.read()
    items: Items = {"facts": functools.partial(_facts, device)}
    for step in manifest.steps:
        for precision in ("float32", "tf32") if step.precision == "float32" else [step.precision]:
            train = functools.partial(_train, device, manifest, step, precision)
            items[item_name(step.title, precision)] = train
    return items


def _train(device: torch.device, manifest: Manifest, step: Step, precision: str) -> Result:
    _configure(device, precision)
    torch.manual_seed(0)
    workload = torch_models.MODELS[step.model](step.batch_size)
    if not math.isclose(workload.weights, step.weights, rel_tol=0.01):
        reason = f"the model has {workload.weights} weights, and anygpu's has {step.weights}"
        return {"status": "failed", "reason": reason}
    loss_scale = step.loss_scale if precision == "float16" else None
    trainer = torch_models.Trainer(workload, device, loss_scale)
    launch = functools.partial(trainer.step, -1)
    launch()
    times = shared.timed(launch, functools.partial(_finish, device), manifest)
    if not math.isfinite(launch().item()):
        return {"status": "failed", "reason": "training reached an infinity or a NaN"}
    return times
