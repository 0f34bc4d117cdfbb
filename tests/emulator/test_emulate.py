"""What `emulate` says when it cannot give a ledger. tests/atlas has the ledgers that it gives."""

import json
import signal
import subprocess
import sys

import pytest

from ledgerprobe.emulator.workload import ANSWER_TOKENS, EmulatedWorkload
from ledgerprobe.launcher.weightless.failure import cause_of_failure
from ledgerprobe_sglang.profile import PROFILE as SGLANG
from ledgerprobe_vllm.profile import PROFILE as VLLM
from tests.support.helpers import BIN, clean_environment, ledgerprobe
from tests.support.vllm.cases import LLAMA_8B
from tests.support.vllm.starts import ENVIRONMENT, OFFLINE

ECHOES = "|".join(profile.workload_script.echoed_errors for profile in (VLLM, SGLANG))
WORKER = "\x1b[0;36m(Worker_TP0 pid=12)\x1b[0;0m ERROR 01-02 03:04:05 [executor.py:7] "


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA_8B, ["--gpu", "V100"], "--gpu V100: the GPUs that can be emulated are A100"),
        (LLAMA_8B, ["--engine", "trtllm"], "the engines that can be emulated are sglang, vllm"),
        (LLAMA_8B, ["--python", "absent"], "--python absent: is neither a Python nor a virtual environment"),
        (LLAMA_8B, ["--python", sys.executable, "--engine", "SGLang"], "has no SGLang installed"),
        (LLAMA_8B, ["--enforce-eager"], "No such option"),
        ({"name": "no model"}, [], "is not a model's config"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_run(tmp_path, config, options, message):
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    done = ledgerprobe("emulate", path, "--gpu", "H100", "-o", tmp_path / "run", *options, status=2)
    (line,) = done.stderr.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.engine
def test_an_engine_that_cannot_start_gets_one_line_with_the_cause_and_its_log(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    command = [*OFFLINE, BIN / "ledgerprobe", "emulate", ".", "--gpu", "H100", "--tp", "3", "-o", "run"]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(ENVIRONMENT), capture_output=True, text=True)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    line = done.stderr.splitlines()[-1]
    assert line.startswith("ledgerprobe: vLLM could not start: Total number of attention heads (32) must be divisible")
    assert line.endswith("; its log is run/engine.log")
    assert "Traceback" in (tmp_path / "run/engine.log").read_text()


@pytest.mark.parametrize(
    ("log", "status", "cause"),
    [
        (["[rank0]: ValueError: too many requests."], 1, "ValueError: too many requests"),
        (["vllm: error: unrecognized arguments: --x"], 2, "unrecognized arguments: --x"),
        (
            ["ImportError: harmless", f"{WORKER}torch.OutOfMemoryError: full", "Exception: WorkerProc failed"],
            1,
            "torch.OutOfMemoryError: full",
        ),
        (
            ['  File "/a/scales.py", line 68, in load', "    assert scale > 0", "AssertionError", "EOFError"],
            -signal.SIGKILL,
            "AssertionError in load (scales.py:68)",
        ),
        (
            ["RuntimeError: no network", "ledgerprobe: It could not start on the emulated GPU; to do without, use -x"],
            1,
            "RuntimeError: no network; It could not start on the emulated GPU; to do without, use -x",
        ),
        (
            ["ledgerprobe: the emulated GPU lacks cuNew", "RuntimeError: not supported"],
            1,
            "RuntimeError: not supported; before that, the emulated GPU refused cuNew",
        ),
        (["INFO loading"], -signal.SIGKILL, "it was killed, perhaps for want of memory"),
        ([], 0, "it ended before any step was seen"),
    ],
)
def test_the_cause_is_the_last_error_that_is_no_echo(log, status, cause):
    assert cause_of_failure("\n".join(log), status, ECHOES) == cause


def test_the_workload_keeps_within_the_model_and_shares_no_prefix():
    rounds = list(EmulatedWorkload("model", 1).rounds(longest_context=512, vocabulary=2000))
    prompts = [prompt for prompts in rounds for prompt in prompts]
    assert {1, 32, 256} <= set(map(len, rounds))
    assert max(map(len, prompts)) + ANSWER_TOKENS <= 512
    assert len({prompt[0] for prompt in prompts}) == len(prompts)
    assert max(map(max, prompts)) < 2000
