"""From what a driver says of a GPU to its architecture, and to the profile that is nearest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

_T = TypeVar("_T")
Version = tuple[int, int]


@dataclass(frozen=True)
class Architecture:
    name: str  # such as "gfx1031", "sm89" or "Xe2"; empty if nothing tells
    profile: str
    lanes: int  # for float32, in one of the units that run a work-group
    execution_units: int = 1  # in one such unit; Intel's own drivers count these


# AMD's drivers name a chip by its instruction set or an old code name, and Mesa by another code
# name. Microsoft's and Apple's give only the product, which tells the generation.
_AMD_NAMES = {
    r"tahiti|pitcairn|(cape)?verde|oland|hainan": "gfx600",
    r"bonaire|hawaii|kaveri|spectre|spooky|kabini|kalindi|mullins": "gfx700",
    r"carrizo|bristol ridge": "gfx801",
    r"tonga|iceland": "gfx802",
    r"fiji|ellesmere|baffin|lexa|polaris1[012]|vegam": "gfx803",
    r"stoney": "gfx810",
    r"vega10": "gfx900",
    r"raven|picasso": "gfx902",
    r"vega12": "gfx904",
    r"vega20": "gfx906",
    r"raven2": "gfx909",
    r"renoir": "gfx90c",
    r"navi10": "gfx1010",
    r"navi12": "gfx1011",
    r"navi14": "gfx1012",
    r"navi21|sienna_cichlid": "gfx1030",
    r"navi22|navy_flounder": "gfx1031",
    r"navi23|dimgrey_cavefish": "gfx1032",
    r"vangogh": "gfx1033",
    r"navi24|beige_goby": "gfx1034",
    r"rembrandt|yellow_carp": "gfx1035",
    r"raphael_mendocino": "gfx1036",
    r"navi31": "gfx1100",
    r"navi32": "gfx1101",
    r"navi33": "gfx1102",
    r"phoenix2?": "gfx1103",
    r"strix1": "gfx1150",
    r"strix_halo": "gfx1151",
    r"krackan1": "gfx1152",
    r"navi44": "gfx1200",
    r"navi48": "gfx1201",
    r"(rx|pro) [45]\d0x?": "gfx803",
    r"vega": "gfx900",
    r"(rx|pro) w?5\d00[ms]?": "gfx1010",
    r"(rx|pro) w?6\d[05]0[ms]?|6[168]0m": "gfx1030",
    r"(rx|pro) w?7\d[05]0[ms]?|[78][4689]0m": "gfx1100",
    r"rx 90\d0": "gfx1201",
}
# In the tables by version, each row holds from its own version up to the next row's.
_AMD_PROFILES = {
    (0, 0): "gfx803",
    (9, 0): "gfx900",
    (10, 0): "gfx1010",
    (10, 3): "gfx1030",
    (11, 0): "gfx1100",
    (12, 0): "gfx1201",
}

_NVIDIA_NAMES = {
    r"gtx? 10[3-8]0": (6, 1),
    r"gtx 16\d0|rtx 20[5-8]0": (7, 5),
    r"rtx 30[5-9]0": (8, 6),
    r"rtx 40[5-9]0": (8, 9),
    r"rtx 50[5-9]0": (12, 0),
}
_NVIDIA_PROFILES = {(0, 0): "sm61", (7, 0): "sm75", (8, 0): "sm86", (10, 0): "sm120"}
_NVIDIA_LANES = {(0, 0): 192, (5, 0): 128, (6, 0): 64, (6, 1): 128, (7, 0): 64, (8, 6): 128}

# Products, Mesa's abbreviations, and the PCI ids that a driver gives for a chip newer than itself.
_INTEL_NAMES = {
    r"arc (pro )?b\d+|1[34]0v|bmg|lnl|0x(e2|64)\w\w": (20, 1),
    r"arc (pro )?a\d+m?|dg2|0x56\w\w": (12, 55),
    r"arc|mtl|arl|0x7d\w\w": (12, 70),
    r"xe|uhd graphics 7\d0|tgl|rkl|adl|rpl|dg1|0x(9a|4[69c]|a7)\w\w": (12, 0),
    r"icl|jsl|ehl|0x(8a|4[5e])\w\w": (11, 0),
    r"(graphics|hd) p?[56]\d\d|gen9|skl|kbl|cfl|cml|0x([15]9|3[1e]|9b|87|5a)\w\w": (9, 0),
}
_INTEL = {
    (0, 0): Architecture("gen8", "gen9", 64, 8),
    (9, 0): Architecture("gen9", "gen9", 64, 8),
    (11, 0): Architecture("gen11", "gen9", 64, 8),
    (12, 0): Architecture("gen12", "gen12", 128, 16),
    (12, 50): Architecture("dg2", "dg2", 128, 16),
    (12, 60): Architecture("Xe-HPC", "dg2", 128, 8),
    (12, 70): Architecture("Xe-LPG", "dg2", 128, 16),
    (20, 0): Architecture("Xe2", "dg2", 128, 8),
    (30, 0): Architecture("Xe3 or later", "dg2", 128, 8),
}

# Where nothing tells, the vendor's oldest profile assumes the least.
_UNKNOWN = {
    "AMD": Architecture("", "gfx803", 64),
    "Intel": Architecture("", "gen9", 64, 8),
    "NVIDIA": Architecture("", "sm61", 128),
}


def identify(maker: str, name: str, version: str) -> Architecture:
    """`version` is NVIDIA's compute capability or Intel's IP version, such as "8.6", if known."""
    name = " ".join(re.sub(r"\((r|tm)\)", " ", name.lower()).split())
    major, _, minor = version.partition(".")
    reported = (int(major), int(minor)) if version else None
    if maker == "AMD":
        for text in (name, _named(_AMD_NAMES, name) or ""):
            if chip := re.search(r"gfx(\d\d?)(\d)[\da-f](?![\da-z])", text):
                return Architecture(chip[0], _row(_AMD_PROFILES, (int(chip[1]), int(chip[2]))), 64)
    if maker == "NVIDIA" and (known := reported or _named(_NVIDIA_NAMES, name)):
        profile, lanes = _row(_NVIDIA_PROFILES, known), _row(_NVIDIA_LANES, known)
        return Architecture(f"sm{known[0]}{known[1]}", profile, lanes)
    if maker == "Intel" and (known := reported or _named(_INTEL_NAMES, name)):
        return _row(_INTEL, known)
    return _UNKNOWN.get(maker, Architecture("", "minimal", 64))


def intel_version(word: int) -> Version:
    """Decodes CL_DEVICE_IP_VERSION_INTEL. Older drivers pack it in bytes, and count otherwise."""
    if word >> 22:
        return word >> 22, word >> 14 & 0xFF
    return word >> 16, {5: 50, 7: 55, 8: 60}.get(word >> 8 & 0xFF, 0)


def _named(table: Mapping[str, _T], name: str) -> _T | None:
    return next((x for words, x in table.items() if re.search(rf"\b({words})\b", name)), None)


def _row(table: Mapping[Version, _T], version: Version) -> _T:
    return table[max(first for first in table if first <= version)]
