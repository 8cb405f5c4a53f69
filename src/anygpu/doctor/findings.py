"""Each thing that TensorFlow needs to reach the GPU, and the fix if it is amiss.

Whatever may crash or hang runs in a child process.
"""

from __future__ import annotations

import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from anygpu.doctor import remedies
from anygpu.doctor.machine import Machine, description
from anygpu.runtime.devices import discovery, drivers
from anygpu.runtime.devices.children import run_python
from anygpu.runtime.devices.info import DeviceInfo, named_profile
from anygpu.settings import SettingError, settings
from anygpu.tensorflow.loading import neighbours
from anygpu.tensorflow.patches.speed import catalog, hashes

OK, WARNING, FAILED = "ok", "warning", "FAILED"
_CHILD_SECONDS = 300
_REINSTALL = "reinstall anygpu into the environment that has TensorFlow"
_WHEELS = ("tensorflow", "tensorflow-cpu", "tensorflow-intel", "tensorflow-directml")
_LOADER = "import pyopencl as cl; print('pyopencl', cl.VERSION_TEXT)"
_KERNEL = """
import tensorflow as tf
from anygpu.tensorflow.loading.startup import plugin

assert plugin, "TensorFlow did not load anygpu"
with tf.device("/GPU:0"):
    x = tf.constant([[1.0, 2.0], [3.0, 4.0]])
    product = (x @ x).numpy().tolist()
assert plugin.devices[0].launches, "the product did not run on the device"
assert product == [[7, 10], [15, 22]], f"the product is wrong: {product}"
"""


class Finding(NamedTuple):
    state: str
    subject: str
    text: str
    fixes: tuple[str, ...] = ()


def findings(machine: Machine) -> Iterator[Finding]:
    """The kernel is tried only if nothing before it has failed."""
    has_failed = False
    for finding in _conditions(machine):
        has_failed |= finding.state == FAILED
        yield finding
    if not has_failed:
        yield _kernel()


def _conditions(machine: Machine) -> Iterator[Finding]:
    text = f"{platform.python_version()}, {description(machine)}"
    if sys.maxsize < 2**32:
        yield Finding(FAILED, "Python", f"{text}, 32-bit", ("install a 64-bit Python",))
    else:
        yield Finding(OK, "Python", text)
    yield from _tensorflow()
    try:
        if forced := settings().profile:
            named_profile(forced)
    except SettingError as error:
        yield Finding(FAILED, "Settings", str(error), ("correct or unset that variable",))
        return
    yield from _speed_patches()
    yield _cache()
    yield (loader := _loader())
    if loader.state == OK:
        yield from _devices(machine)


def _tensorflow() -> Iterator[Finding]:
    versions = {}
    for wheel in _WHEELS:
        try:
            versions[wheel] = metadata.version(wheel)
        except metadata.PackageNotFoundError:
            continue
    listed = ", ".join(f"{wheel} {version}" for wheel, version in versions.items())
    install = f'pip install "tensorflow=={neighbours.RELEASES[-1]}.*"'
    if not versions:
        yield Finding(FAILED, "TensorFlow", "it is not installed", (install,))
    elif not all(map(neighbours.is_supported, versions.values())):
        fix = f"run `pip uninstall {' '.join(versions)}`, then `{install}`"
        text = f"{listed}; anygpu needs {neighbours.releases_text()}"
        yield Finding(FAILED, "TensorFlow", text, (fix,))
    else:
        yield Finding(OK, "TensorFlow", listed)
    if not any("anygpu" in file.name for file in neighbours.libraries()):
        yield Finding(FAILED, "Plugin", "it is not in tensorflow-plugins", (_REINSTALL,))
    for other in neighbours.device_plugins():
        fix = "uninstall its package (tensorflow-directml-plugin, say), or use a new environment"
        yield Finding(FAILED, "Plugin", f"anygpu stands aside for another: {other}", (fix,))


def _speed_patches() -> Iterator[Finding]:
    if not settings().speed_patches:
        yield Finding(WARNING, "Patches", catalog.SWITCHED_OFF, ("unset that variable",))
        return
    unknown = [x for x in catalog.PATCHES if hashes.installed(x.package) and not hashes.is_known(x)]
    for patch in unknown:
        fix = f"upgrade anygpu, or install {patch.package} {hashes.known_releases(patch)}"
        yield Finding(WARNING, "Patches", patch.off_because(catalog.UNKNOWN_SOURCE), (fix,))
    if not unknown:
        yield Finding(OK, "Patches", "each speed patch knows the source that it changes")


def _cache() -> Finding:
    folder = settings().cache_dir
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        text = f"cannot write to {folder} ({error.strerror}), so each run builds its kernels again"
        return Finding(WARNING, "Cache", text, ("set ANYGPU_CACHE_DIR to a folder of your own",))
    return Finding(OK, "Cache", str(folder))


def _child(program: str) -> tuple[bool, list[str]]:
    """Whether it succeeded; then the lines of its output, or else of its errors."""
    plain = {"ANYGPU_LOG": "normal", "ANYGPU_CPU_OPS": ""}
    child = run_python(program, seconds=_CHILD_SECONDS, **plain)
    if child.status is None:
        return False, [f"there was no answer in {_CHILD_SECONDS} s"]
    lines = child.errors if child.status else child.output
    if child.status not in (0, 1) or not lines:
        lines.append(f"the process ended with status {child.status}")
    return not child.status, lines


def _loader() -> Finding:
    works, lines = _child(_LOADER)
    if works:
        return Finding(OK, "OpenCL loader", lines[-1])
    fixes = ["pip install --force-reinstall pyopencl"]
    fixes += ["install your graphics driver, which brings OpenCL.dll"] * (sys.platform == "win32")
    return Finding(FAILED, "OpenCL loader", lines[-1], tuple(fixes))


def _devices(machine: Machine) -> Iterator[Finding]:
    found, wanted = discovery.survey(fresh=True), settings().visible_devices
    chosen: list[DeviceInfo] = []
    try:
        chosen = discovery.select(found, wanted)
        mistake = f"{discovery.variable()}={wanted} hides every device"
    except discovery.NoDevice as reason:
        mistake = reason.cause
    state = WARNING if chosen else FAILED  # of a fault that another device may make up for
    if machine.closed:
        text = f"you may not open {', '.join(machine.closed)}"
        yield Finding(state, "Permissions", text, (remedies.for_closed_files(machine),))
    elif machine.lacks_device_files:
        text = "there is a graphics card, but /dev has no file for it"
        yield Finding(state, "Permissions", text, (remedies.for_missing_files(machine),))
    elif machine.system in ("Linux", "WSL"):
        yield Finding(OK, "Permissions", "no GPU's device file is closed to you")
    working = [*found.devices, *(twin for twin, _ in found.twins)]
    for info in working:
        text = f"{info.platform} {info.driver} runs {info.title} ({info.kind})"
        yield Finding(OK, "Driver", text)
    for problem in found.problems:
        yield Finding(state, "Driver", problem, (remedies.for_broken_driver(machine),))
    for text in found.too_old:
        yield Finding(WARNING, "Driver", text)
    for library in found.idle:
        if library != drivers.SYSTEM:
            yield Finding(WARNING, "Driver", f"{library} lists no device")
    yield from _cards(machine, found, state)
    if chosen:
        yield Finding(OK, "Choice", f"GPU:0 is {chosen[0].title} ({chosen[0].kind})")
    elif wanted is not None:
        fix = f"unset {discovery.variable()}, or set it to a device that `anygpu devices` lists"
        yield Finding(FAILED, "Choice", mistake, (fix,))
    else:
        extra = "" if found.devices else f"run `{drivers.GET_CPU_RUNTIME}` and "
        fix = f"mend the above; or, to try it without a GPU, {extra}set ANYGPU_VISIBLE_DEVICES=cpu"
        yield Finding(FAILED, "Choice", "there is no GPU to give to TensorFlow", (fix,))


def _cards(machine: Machine, found: discovery.Survey, state: str) -> Iterator[Finding]:
    served = {info.maker for info in found.devices if info.is_gpu}
    for maker in machine.makers:
        if maker not in served:
            text = f"there is an {maker} card, but no working OpenCL driver lists it"
            yield Finding(state, "GPU", text, (remedies.for_driver(machine, maker),))
    if not machine.makers and not served:
        fixes = [f"for {x}, {remedies.for_driver(machine, x)}" for x in remedies.MAKERS]
        if machine.system == "macOS":
            fixes = [remedies.for_driver(machine, "Apple")]
        text = "no OpenCL driver lists one, and the system shows no AMD, Intel or NVIDIA card"
        yield Finding(state, "GPU", text, tuple(fixes))


def _kernel() -> Finding:
    works, lines = _child(_KERNEL)
    if works:
        return Finding(OK, "Kernel", "TensorFlow ran a matrix product on GPU:0, and it is right")
    if aside := [x for x in lines if x.startswith("anygpu: not in use")]:
        return Finding(FAILED, "Kernel", aside[0].removeprefix("anygpu: "))
    fixes = (
        'if `python -c "import tensorflow"` fails too, reinstall TensorFlow',
        "otherwise update the driver, and attach the output of `anygpu selftest` to a bug report",
    )
    return Finding(FAILED, "Kernel", lines[-1], fixes)
