"""`installation DIRECTORY HOOK_POINTS_JSON`, `eager|compiled|graphed DIRECTORY` or `counters DIRECTORY`."""

import json
import os
import sys
from pathlib import Path


def main(task: str, directory: Path, more: list[str]) -> object:
    if task == "installation":
        from ledgerprobe.probe.selfcheck.installation import describe

        return describe(json.loads(more[0]))
    # A pool of compilers takes longer to start than these few kernels take to build.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch

    from ledgerprobe.probe.selfcheck.runs import Trial

    with torch.inference_mode():
        if task != "counters":
            return Trial(task).record(directory)
        Trial("eager").run_for_counters()
    return None


if __name__ == "__main__":
    output = Path(sys.argv[2])
    (output / "result.json").write_text(json.dumps(main(sys.argv[1], output, sys.argv[3:])))
