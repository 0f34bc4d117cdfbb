"""A wheel and an installation from git, each in an environment of its own, probe an engine that lacks ledgerprobe.

On two emulated GPUs, one engine has two pipeline stages and the other two tensor shards.
"""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

from ledgerprobe.cli.report import report as report_verb
from tests.support.helpers import ROOT, checked_json, clean_environment, select, total
from tests.support.vllm import tiny_models as tiny
from tests.support.vllm.engine_runs import EAGER, EMULATED, SCRIPT
from tests.support.vllm.starts import OFFLINE

pytestmark = pytest.mark.engine
UV, PIP = ROOT / ".tools/uv/bin/uv", ROOT / ".tools/uv/bin/pip"
PINS = ("-c", ROOT / "requirements/gpu.txt")
ITEM_BYTES = 2
STREAM_BYTES = tiny.HIDDEN * ITEM_BYTES  # of one token's hidden state
BENCH_VOCAB = 10240  # `vllm bench` draws token ids below 10,000


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


class Installation(NamedTuple):
    directory: Path

    @classmethod
    def empty(cls, directory):
        call(UV, "venv", "--python", sys.executable, directory / "tool")
        return cls(directory)

    @property
    def python(self):
        return self.directory / "tool/bin/python"

    def ledgerprobe(self, *arguments, env=None):
        environment = clean_environment({**EMULATED, "PYTHONPATH": "", **(env or {})})
        return call(self.python.with_name("ledgerprobe"), *arguments, cwd=self.directory, env=environment)

    def emulate(self, *command, env):
        self.ledgerprobe("run", "--emulate", "H100:2", "-o", "run", "--", *OFFLINE, *command, env=env)

    def decode_step(self, *options):
        options = ("--phase", "decode", "--per", "step", "--format", "json", *options)
        return checked_json(self.ledgerprobe("report", "run", *options), "report")


@pytest.fixture(scope="module")
def engine_python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("engine")
    call(sys.executable, "-m", "venv", "--without-pip", directory)
    (packages,) = directory.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "ledgerprobe" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    assert subprocess.run([directory / "bin/python", "-Ic", "import ledgerprobe"], capture_output=True).returncode == 1
    return directory / "bin/python"


@pytest.fixture(scope="module")
def wheel(models, engine_python, tmp_path_factory):
    """Built by way of the source distribution. Its engine has two pipeline stages, in forked processes."""
    tool = Installation.empty(tmp_path_factory.mktemp("wheel"))
    call(UV, "build", "--out-dir", tool.directory / "dist", ROOT)
    call(UV, "pip", "install", "--python", tool.python, *PINS, *tool.directory.glob("dist/*.whl"))
    engine = {"model": str(models["qwen3"]), "pipeline_parallel_size": 2, **EAGER}
    # An empty home, so that the native library is built again. Only the compiled kernels are the other tests'.
    (home := tool.directory / "emulator").mkdir()
    (kernels := EMULATED["LEDGERPROBE_EMULATOR_HOME"] / "H100").mkdir(parents=True, exist_ok=True)
    (home / "H100").symlink_to(kernels)
    tool.emulate(engine_python, SCRIPT, "results.json", json.dumps([engine]), env={"LEDGERPROBE_EMULATOR_HOME": home})
    return tool


@pytest.fixture(scope="module")
def git(models, engine_python, tmp_path_factory):
    """From a commit of the working tree. Its engine is `vllm bench` on two tensor shards, in spawned processes."""
    tool = Installation.empty(tmp_path_factory.mktemp("git"))
    repository = tool.directory / "ledgerprobe.git"
    call("git", "init", "--bare", repository)
    snapshot = ("git", "--git-dir", repository, "--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test@")
    call(*snapshot, "add", "--all", cwd=ROOT)
    call(*snapshot, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot", cwd=ROOT)
    call(UV, "pip", "install", "--python", tool.python, *PINS, "-r", ROOT / "pyproject.toml")  # pip is slow at these
    call(PIP, "--python", tool.python, "install", "--no-compile", *PINS, f"git+file://{repository}")
    tool.emulate(
        *(engine_python, "-m", "vllm.entrypoints.cli.main", "bench", "latency"),
        *("--model", models["qwen3"], "--load-format", "dummy", "--skip-tokenizer-init", "--disable-detokenize"),
        *("--enforce-eager", "--tensor-parallel-size", 2, "--max-model-len", 64),
        *("--hf-overrides", json.dumps({"vocab_size": BENCH_VOCAB})),
        *("--input-len", 8, "--output-len", 5, "--batch-size", 1, "--num-iters", 2, "--num-iters-warmup", 0),
        env={"VLLM_ALLREDUCE_USE_FLASHINFER": 0},
    )
    return tool


@pytest.fixture(params=["wheel", "git"])
def installed(request):
    return request.getfixturevalue(request.param)


def test_every_file_of_every_package_is_installed_and_no_engine_is(installed):
    (packages,) = installed.directory.glob("tool/lib/*/site-packages")
    wanted = {
        path.relative_to(home)
        for home in (ROOT / "src", ROOT / "adapters")
        for path in home.glob("ledgerprobe*/**/*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {Path("ledgerprobe/ledger/rules/rules.toml"), Path("ledgerprobe_vllm/worker.py")} <= wanted
    assert [path for path in wanted if not (packages / path).is_file()] == []
    assert not [*packages.glob("torch*"), *packages.glob("vllm*")]


def test_emulate_starts_an_engine_in_another_environment(installed, models, engine_python):
    """The model's context of 512 tokens is shorter than the workload's longest prompts."""
    command = (installed.python.with_name("ledgerprobe"), "emulate", models["qwen3"], "--gpu", "H100", "--layers", 1)
    command += ("--python", engine_python, "-o", "emulated", "--", "--enforce-eager")
    call(*OFFLINE, *command, cwd=installed.directory, env=clean_environment({**EMULATED, "PYTHONPATH": ""}))
    size = ("--batch", 32, "--context", 100, "--format", "json")
    ours, reference = (json.loads(installed.ledgerprobe("budget", of, *size)) for of in ("emulated", models["qwen3"]))
    assert (ours["ranks"][0]["layers_started"], ours["ranks"][0]["layers"]) == (3, tiny.LAYERS)
    assert ours["totals"]["flops"] == reference["totals"]["flops"]


def test_the_wheel_builds_the_emulated_gpu_from_its_own_sources(wheel):
    (library,) = wheel.directory.glob("emulator/library-*/libcuda.so.1")
    assert library.read_bytes().startswith(b"\x7fELF")
    assert wheel.decode_step()["run"]["emulated"]


def test_every_format_of_the_report_is_written(installed):
    (formats,) = (option.type.choices for option in report_verb.params if "--format" in option.opts)
    for name in formats:
        assert "mlp_proj" in installed.ledgerprobe("report", "run", "--format", name)


def test_pipeline_stages_hold_their_own_layers_and_pass_the_stream_on(wheel):
    document = wheel.decode_step()
    rows = document["rows"]
    assert [{row["layer"] for row in select(rows, "attention", rank=rank)} for rank in (0, 1)] == [{0, 1}, {2, 3}]
    assert [{row["rank"] for row in select(rows, term)} for term in ("embedding", "lm_head")] == [{0}, {1}]
    assert [phase["steps"] for phase in document["phases"]] == [8, 8]
    assert document["warnings"] == []

    launches = select(wheel.decode_step("--by", "kernel")["rows"], "collective")
    (sent,), (received,) = select(launches, rank=0, name="c10d::send"), select(launches, rank=1, name="c10d::recv_")
    # The hidden state and the residual. Their description goes from host to host, which is no launch.
    assert total([sent]) == total([received]) == 2 * STREAM_BYTES

    (flops,) = select(document["skew"], figure="flops")
    assert (flops["across"], flops["ranks"]) == ("stages", [0, 1])
    assert flops["values"][1] - flops["values"][0] == pytest.approx(2 * tiny.VOCAB * tiny.HIDDEN, rel=0.01)


def test_tensor_shards_hold_half_the_weights_and_reduce_twice_a_layer(git):
    document = git.decode_step()
    assert [phase["steps"] for phase in document["phases"]] == [8, 8]
    for rank in (0, 1):
        rows = select(document["rows"], rank=rank, layer=2)
        assert total(select(rows, "mlp_proj"), "weight_bytes") == 3 * tiny.HIDDEN * tiny.INTERMEDIATE * ITEM_BYTES / 2
        (adds,) = select(rows, "residual")
        assert (adds["terms"], adds["flops"]) == (["norm", "residual"], 2 * (4 + 1) * tiny.HIDDEN)
        reductions = select(rows, "collective")
        assert (total(reductions, "kernels"), total(reductions)) == (2, 2 * 2 * STREAM_BYTES)
        (lookup,) = select(document["rows"], "embedding", rank=rank)
        assert lookup["weight_bytes"] == STREAM_BYTES  # one row of the table
        # This rank's half of the logits is read, and the whole is written. The embedding's shards are summed too.
        outside = select(document["rows"], "collective", rank=rank, layer=None)
        assert total(outside) == 1.5 * BENCH_VOCAB * ITEM_BYTES + 2 * STREAM_BYTES
    assert document["warnings"] == []

    skews = {skew["figure"]: skew for skew in select(document["skew"], across="shards")}
    assert [skews[figure]["percent"] for figure in ("kernels", "bytes", "collective_bytes", "flops")] == [0] * 4
    assert skews["wall_ns"]["values"] == [phase["wall_ns"] / 8 for phase in document["phases"]]
