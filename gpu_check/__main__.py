"""`PYTHONPATH=src:adapters python -m gpu_check`, which needs no install."""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from ledgerprobe.errors import InputError

_ROOT = Path(__file__).resolve().parents[1]
_NEEDED = ("torch", "click", "msgspec", "pydemumble", "rich")


def main() -> int:
    parser = argparse.ArgumentParser("python -m gpu_check", description="Check ledgerprobe on this machine's GPU.")
    default = Path(f"runs/gpu-check-{time.strftime('%Y%m%d-%H%M%S')}.tar.xz")
    parser.add_argument("-o", "--output", type=Path, default=default, help="the archive; runs/gpu-check-TIME.tar.xz")
    parser.add_argument("--emulate", metavar="GPU", help="use this emulated GPU; H100 is used if there is no real one")
    parser.add_argument("--seconds", type=int, default=300, help="checks that do not fit in these are skipped; 300")
    options = parser.parse_args()
    # The tasks run in other directories, where a relative path would lead nowhere.
    given = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join([*given, str(_ROOT)])
    try:
        if missing := [name for name in _NEEDED if find_spec(name) is None]:
            raise InputError(f"{sys.executable} lacks {', '.join(missing)}; install them, or give make another PYTHON=")
        from gpu_check.session import run_checks

        return 0 if run_checks(options.output, options.emulate, options.seconds) else 1
    except InputError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
