"""The environment variables."""

from __future__ import annotations

import pytest

from anygpu.settings import Check, Log, SettingError, settings


@pytest.mark.parametrize(("text", "strict"), [('"1" ', True), ("True", True), ("", False)])
def test_a_switch(setenv, text, strict):
    setenv(ANYGPU_STRICT=text)
    assert settings().strict is strict


def test_a_switch_that_means_nothing(setenv):
    setenv(ANYGPU_STRICT="very")
    with pytest.raises(SettingError, match="ANYGPU_STRICT=very"):
        settings()


@pytest.mark.parametrize(("own", "expected"), [(None, "1"), ("", ""), ("0", "0")])
def test_the_directml_variable_counts_when_ours_is_unset(setenv, own, expected):
    setenv(ANYGPU_VISIBLE_DEVICES=own, DML_VISIBLE_DEVICES="1")
    assert settings().visible_devices == expected


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        ("ANYGPU_LOG", ' "Silent" ', "log", Log.SILENT),
        ("ANYGPU_LOG", "0", "log", Log.SILENT),
        ("ANYGPU_LOG", "99", "log", Log.IR),
        ("ANYGPU_LOG", "", "log", Log.NORMAL),
        ("ANYGPU_SPEED_PATCHES", "Off", "speed_patches", False),
        ("ANYGPU_SPEED_PATCHES", "", "speed_patches", True),
        ("ANYGPU_OUT_OF_RANGE", ' "Ignore" ', "ignores_out_of_range", True),
        ("ANYGPU_OUT_OF_RANGE", "raise", "ignores_out_of_range", False),
        ("ANYGPU_OUT_OF_RANGE", None, "ignores_out_of_range", False),
        ("ANYGPU_CHECK", "ON", "check", Check.CLUSTERS),
        ("ANYGPU_CHECK", "'Ops'", "check", Check.OPS),
        ("ANYGPU_CPU_OPS", '"MatMul", Conv* ;Exp', "cpu_ops", ("matmul", "conv*", "exp")),
        ("ANYGPU_CACHE_LIMIT", "1.5 GiB", "cache_limit", 3 << 29),
        ("ANYGPU_PROFILE ", " GFX803", "profile", "gfx803"),
    ],
)
def test_spaces_quotes_and_case_do_no_harm(setenv, name, text, field, value):
    setenv(**{name: text})
    assert getattr(settings(), field) == value


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("ANYGPU_LOG", "silent, normal"),
        ("ANYGPU_CHECK", "ops"),
        ("ANYGPU_CACHE_LIMIT", "500M"),
        ("ANYGPU_OUT_OF_RANGE", "raise, ignore"),
    ],
)
def test_a_wrong_value_is_told_the_right_ones(setenv, name, advice):
    setenv(**{name: "-x"})
    with pytest.raises(SettingError, match=f"{name}=-x .*{advice}"):
        settings()
