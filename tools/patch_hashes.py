"""Print the hashes of the source that the speed patches rely on, in wheels of TensorFlow or Keras.

    pip download --no-deps keras==3.17.0
    python tools/patch_hashes.py keras-3.17.0-py3-none-any.whl

For a hash that is new, compare `--source` with that of a known release, mend the patch if it needs
that, and record the hash with `--write`. Then run the patches' tests on the new release.
"""

from __future__ import annotations

import argparse
import json
import zipfile
from pathlib import Path

from anygpu.tensorflow.patches.speed import catalog, hashes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--source", action="store_true", help="print the lines that are hashed")
    parser.add_argument("--write", action="store_true", help=f"add them to {hashes.KNOWN.name}")
    options, known = parser.parse_args(), hashes.known()
    for wheel in options.wheels:
        root, version = zipfile.Path(wheel), wheel.name.split("-")[1]
        for patch in (x for x in catalog.PATCHES if (root / f"{x.package}/__init__.py").is_file()):
            digest, own = hashes.digest(patch, root), known.setdefault(patch.name, {})
            state = "known" if digest in own else "NEW"
            print(f"{patch.package} {version}  {digest}  {state:5}  {patch.name}")
            if options.source:
                print("\n".join(hashes.source(patch, root)))
            own[digest] = " ".join(dict.fromkeys([*own.get(digest, "").split(), version]))
    if options.write:
        hashes.KNOWN.write_text(json.dumps(known, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
