#!/usr/bin/env python3
"""Check and time anygpu on this machine's GPU, beside PyTorch where that is installed.

It needs Linux, Python with NumPy, and the GPU's OpenCL driver. It installs nothing.
"""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("The kit needs Python 3.10 or later.")
    sys.dont_write_bytecode = True
    from cardkit.main import main

    sys.exit(main(__doc__))
