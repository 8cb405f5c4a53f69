"""The programs. Each is a function of a module here, which sets up and returns one step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

Step: TypeAlias = Callable[[], object]  # gives the arrays to compare, in any nest


@dataclass(frozen=True)
class Program:
    title: str
    package: str  # whose version the table shows
    function: str  # as module.name
    arguments: tuple[object, ...] = ()
    uses_tf_keras: bool = False
    # Stock is given oneDNN on any processor, unless that would take minutes a step without AVX-512.
    # It is then timed with its own choice of kernels, and Eigen's give the results to compare.
    forces_onednn: bool = True
    norm: float = math.inf  # the order of the one in which results are compared


def _hugging_face(title: str, function: str, *arguments: object) -> Program:
    return Program(title, "transformers", f"hugging_face.{function}", arguments, True)


_FAMILIES = """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2
InceptionV3 MobileNet MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception
""".split()
_AI_BENCHMARK = """MobileNet-V2 Inception-V3 Inception-V4 Inception-ResNet-V2 ResNet-V2-50
ResNet-V2-152 VGG-16 SRCNN VGG-19 SRGAN DPED U-Net SPADE ICNet PSPNet DeepLab Pixel-RNN LSTM GNMT
""".split()

PROGRAMS = {
    "bert": _hugging_face("BERT, fine-tuned by `fit`", "fine_tuning"),
    "gpt2": _hugging_face("GPT-2, eager generation", "generation", "gpt2", False),
    "gpt2_compiled": _hugging_face("GPT-2, `jit_compile=True`", "generation", "gpt2", True),
    "t5": _hugging_face("T5, eager generation", "generation", "t5", False),
    "t5_compiled": _hugging_face("T5, `jit_compile=True`", "generation", "t5", True),
    "hub_classifier": Program("A BERT classifier with LoRA", "keras-hub", "hub.classifier"),
    "hub_causal": Program("Gemma with LoRA, and generation", "keras-hub", "hub.causal_model"),
    "hub_detector": Program("RetinaNet with its suppression", "keras-hub", "hub.detector"),
    "ocr_detector": Program("Text detector", "keras-ocr", "ocr.detector", (), True),
    "ocr_recogniser": Program("Text recogniser", "keras-ocr", "ocr.recogniser", (), True),
    "unet": Program("U-Net", "keras", "recipes.segmentation"),
    "diffusion": Program("A diffusion step", "keras", "recipes.diffusion"),
    "audio": Program("Spectrograms of varying length", "keras", "recipes.audio"),
    "gan": Program("A GAN with a gradient penalty", "keras", "recipes.gan"),
    "recommender": Program("A recommender with a million items", "keras", "recipes.recommender"),
    "life": Program("Resume, TensorBoard, export and TFLite", "keras", "life.save_and_load"),
    # A ReLU whose input rounds to the other side of zero moves a few of these gradients far.
    **{x.lower(): Program(x, "keras", "recipes.application", (x,), norm=2) for x in _FAMILIES},
    **{
        f"ai{number}": Program(
            f"AI-Benchmark {number}, {name}",
            "ai-benchmark",
            "ai_tests.test",
            (number,),
            uses_tf_keras=True,
            forces_onednn=False,
        )
        for number, name in enumerate(_AI_BENCHMARK, 1)
    },
}
