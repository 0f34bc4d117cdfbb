"""One `ledgerprobe emulate`, and the folder that keeps its run so that it need not be made twice."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[1]
RUNS = ROOT / ".tools/atlas"
LEDGERPROBE = Path(sys.executable).with_name("ledgerprobe")
_PYTHONS = {"vllm": "", "sglang": "--python .venv-sglang"}
_PINS = {"vllm": "requirements/gpu.txt", "sglang": "requirements/sglang.txt"}
# The engines' libraries try to download kernels, and what they got would change the ledger.
_OFFLINE = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
_ENVIRONMENT = {
    "LEDGERPROBE_EMULATOR_HOME": str(ROOT / ".tools/emulator"),
    "FLASHINFER_NO_DOWNLOAD": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


class StartFailed(Exception):
    pass


@dataclass(frozen=True)
class Start:
    model: str  # in atlas/models
    engine: str
    gpu: str = "H100"
    tp: int = 1
    arguments: str = ""  # the engine's
    variables: str = ""
    options: str = "--layers 3"

    def having(self, arguments: str = "", variables: str = "") -> "Start":
        return replace(
            self, arguments=f"{self.arguments} {arguments}".strip(), variables=f"{self.variables} {variables}".strip()
        )

    @property
    def config(self) -> str:
        return f"atlas/models/{self.model}.json"

    @property
    def command(self) -> str:
        """As it is typed at the top of a clone."""
        words = (
            *(self.variables, "ledgerprobe emulate", self.config, f"--gpu {self.gpu} --engine {self.engine}"),
            *(_PYTHONS[self.engine], f"--tp {self.tp}" * (self.tp > 1), self.options),
            f"-- {self.arguments}" * bool(self.arguments),
        )
        return " ".join(filter(None, words))

    @property
    def run(self) -> Path:
        """Another command, config or version of the engine gets another folder."""
        pins = (ROOT / _PINS[self.engine]).read_text().splitlines()
        inputs = [self.command, (ROOT / self.config).read_text(), *(p for p in pins if p.startswith(self.engine))]
        return RUNS / f"{self.model}-{self.engine}-{self.gpu}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]}"

    def record(self, run: Path, **variables: str) -> None:
        """The run gets its name only once it is whole."""
        unfinished = run.with_name(f"{run.name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        words = shlex.split(self.command)
        at = words.index("ledgerprobe")
        words[at : at + 2] = [str(LEDGERPROBE), "emulate", "-o", str(unfinished)]
        environment = {**os.environ, **_ENVIRONMENT, **variables}
        done = subprocess.run([*_OFFLINE, "env", *words], cwd=ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise StartFailed(f"{self.command}\n  {done.stderr.splitlines()[-1]}")
        shutil.rmtree(run, ignore_errors=True)
        unfinished.rename(run)
