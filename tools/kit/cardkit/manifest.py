"""What the builder tells the kit, in `kit.json`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FILE_NAME = "kit.json"
PRECISIONS = ("float32", "float16")


@dataclass(frozen=True)
class Step:
    """A saved training step, and what the builder's OpenCL CPU device made of it."""

    model: str
    precision: str
    batch_size: int
    weights: int  # trainable, by which PyTorch's twin is recognised
    loss_scale: float
    inputs_digest: str
    norms: list[float]  # see `steps.norms`

    @property
    def title(self) -> str:
        return f"{self.model} step, batch {self.batch_size}"

    @property
    def file(self) -> str:
        return f"steps/{self.model}-{self.precision}.step"


@dataclass(frozen=True)
class Manifest:
    commit: str
    machine: str  # as `platform.machine()` names the wheels' processor
    is_small: bool  # a rehearsal, whose figures mean nothing
    wheels: dict[str, list[str]]  # by Python's version
    steps: list[Step]

    def write(self, kit: Path) -> None:
        (kit / FILE_NAME).write_text(json.dumps(asdict(self)), "utf-8")

    @staticmethod
    def read(kit: Path = ROOT) -> Manifest:
        fields = json.loads((kit / FILE_NAME).read_text("utf-8"))
        return Manifest(**fields | {"steps": [Step(**x) for x in fields["steps"]]})
