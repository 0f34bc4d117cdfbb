"""`TASK DIRECTORY`"""

import json
import sys
from pathlib import Path

import torch

from gpu_check.tasks import copying, device, step_times, term_steps

_TASKS = {
    "device": device.describe,
    "times": step_times.measure,
    "copy": copying.copy_for_a_while,
    "term-ledgers": term_steps.record_ledgers,
    "term-counters": term_steps.run_for_counters,
}

if __name__ == "__main__":
    output = Path(sys.argv[2])
    with torch.inference_mode():
        result = _TASKS[sys.argv[1]](output)
    (output / "result.json").write_text(json.dumps(result))
