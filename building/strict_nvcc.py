"""Runs the compiler that its arguments name, and fails if that serialises a kernel's `wgmma`.

Such a kernel is right but slow. ptxas reports it as information, which no flag makes an error.
"""

import re
import subprocess
import sys

_SERIALISED = re.compile(r"wgmma\S* instructions are serialized")


def main(command: list[str]) -> None:
    result = subprocess.run(command, stderr=subprocess.PIPE, errors="replace")
    sys.stderr.write(result.stderr)
    if result.returncode == 0 and _SERIALISED.search(result.stderr):
        raise SystemExit(
            "error: this CUDA toolkit serialises the wgmma instructions of the kernels above, "
            "which would lose their speed. Use a release that docs/installing.md lists as compiled."
        )
    sys.exit(result.returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
