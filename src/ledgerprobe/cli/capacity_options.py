"""What `budget` and `size` share: their options, and reading a config or a run."""

import math
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ledgerprobe.cli.common import BATCH, CONTEXT, LIFE
from ledgerprobe.errors import InputError, blaming

if TYPE_CHECKING:
    from ledgerprobe.analysis.capacity.machine import Machine
    from ledgerprobe.analysis.capacity.replica import Speculation
    from ledgerprobe.analysis.capacity.run_replica import RunReplica
    from ledgerprobe.hardware.gpus import Gpu
    from ledgerprobe.model.architecture import Architecture

Options = dict[str, Any]
RANKS = click.IntRange(1, 2**16)
_DTYPES = ("weight_dtype", "kv_dtype", "dtype")
_CONFIG_ONLY = ("fusion", "tp", "ep", "dp", "pp", *_DTYPES, "draft_tokens", "draft_layers")


class Amount(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        amount = super().convert(value, param, ctx)
        return self.fail("nan is not an amount.", param, ctx) if math.isnan(amount) else amount


def _option(name: str, kind: Any, metavar: str, description: str) -> Any:
    return click.option(name, type=kind, metavar=metavar, help=description)


_SHARED = (
    _option("--dtype", str, "T", "For a config: what is not quantised, such as bfloat16."),
    _option("--weight-dtype", str, "T", "For a config: the layers' weights, such as fp8 or nvfp4."),
    _option("--kv-dtype", str, "T", "For a config: the KV cache."),
    _option("--draft-tokens", click.IntRange(1, 64), "N", "For a config: speculate, with so many drafts a step."),
    _option("--draft-layers", click.IntRange(0, 64), "N", "For a config: the drafter's; 0 for n-grams.  [default: 1]"),
    _option("--acceptance", Amount(0, 1), "F", "The chance that a draft is right, if those before it were."),
    _option("--rank", int, "N", "For a run: the rank to go by.  [default: the first]"),
    LIFE,
    click.option("--no-calibration", is_flag=True, help="For a run: do not correct the times by its own."),
    _option("--bandwidth", Amount(1e-3, 1e9), "GB/S", "In place of the GPU's own."),
    _option("--memory", Amount(1e-3, 1e9), "GIB", "In place of the GPU's own."),
    _option("--teraflops", Amount(1e-3, 1e9), "N", "In place of the GPU's own dense 16-bit peak."),
    _option("--network", Amount(1e-3, 1e9), "GB/S", "From each GPU to other nodes.  [default: 50]"),
    _option("--memory-share", Amount(0.01, 1), "F", "That the engine may take.  [default: 0.9]"),
    _option("--max-requests", BATCH, "N", "The engine's limit for a step.  [default: 1024, or 256 on a small GPU]"),
    _option("--max-tokens", CONTEXT, "N", "The engine's limit for a step.  [default: 8192, or 2048 on a small GPU]"),
    _option("--launch-us", Amount(0, 1e6), "US", "The host's cost for a launch.  [default: 5]"),
)


def capacity_options(command: Callable[..., None]) -> Callable[..., None]:
    return reduce(lambda wrapped, option: option(wrapped), reversed(_SHARED), command)


def is_run(path: Path) -> bool:
    from ledgerprobe.sources.config.reader import is_recording_file

    with blaming(path):
        if path.is_dir():
            return not (path / "config.json").exists() or is_recording_file(path / "config.json")
        return is_recording_file(path)


def shards_of_config(source: str, options: Options) -> "Callable[[int], Architecture]":
    """Gives one rank's model for a tensor-parallel size, or raises ValueError."""
    from ledgerprobe.model.architecture import read_architecture
    from ledgerprobe.sources.config.reader import read_config

    if options["rank"] is not None:
        raise InputError("--rank is for a run; a config's ranks are alike")
    if options["life"]:
        raise InputError("--life is for a run")
    config = read_config(source)
    return cache(lambda ranks: read_architecture(config, ranks, *(options[name] for name in _DTYPES)))


def dtype_warnings(model: "Architecture", options: Options) -> list[str]:
    warning = (
        "these figures are for float32, as the config says, but an engine may serve such a model in 16 bits; "
        "give --dtype bfloat16 to budget that"
    )
    return [warning] if model.activation_bytes == 4 and not options["dtype"] else []


def speculation_of(options: Options) -> "Speculation":
    from ledgerprobe.analysis.capacity.replica import Speculation

    drafts, acceptance, layers = (options[name] for name in ("draft_tokens", "acceptance", "draft_layers"))
    if (drafts, acceptance, layers) == (None, None, None):
        return Speculation()
    if drafts is None or acceptance is None:
        raise InputError("speculation needs both --draft-tokens and --acceptance")
    return Speculation(drafts, acceptance, 1 if layers is None else layers)


def replica_of_run(path: Path, options: Options) -> "tuple[RunReplica, list[str], str]":
    """With the run's warnings, and which of its lives this is, in words."""
    from ledgerprobe.analysis.capacity.run_replica import RunReplica
    from ledgerprobe.analysis.report.ranks import build_report
    from ledgerprobe.cli.opening import open_run
    from ledgerprobe.sources.ledgers import ledgers_of

    run = ledgers_of(open_run([path], options["life"]))
    if given := [f"--{name.replace('_', '-')}" for name in _CONFIG_ONLY if options.get(name) not in (None, ())]:
        raise InputError(f"{given[0]} is for a config; a run has the engine's own kernels, shards and dtypes")
    report = build_report(run, run.ranks[0].rank if options["rank"] is None else options["rank"])
    replica = RunReplica(report.ranks[0], options["acceptance"], calibrates=not options["no_calibration"])
    warnings = list(report.warnings)
    if options["acceptance"] is not None and not replica.speculation.draft_tokens:
        raise InputError(f"{path}: checks no draft tokens, so --acceptance has nothing to apply to")
    if options["acceptance"] is None and replica.speculation.draft_tokens:
        warnings.append("the run speculates, and no draft is counted as accepted; give --acceptance")
    return replica, warnings, f" in life {run.life} of {run.lives} (see --life)" if run.lives > 1 else ""


def machine_of(name: str | None, options: Options, own: "Gpu | None" = None) -> "Machine":
    from ledgerprobe.analysis.capacity.machine import Machine
    from ledgerprobe.hardware.gpus import GIB, GPU_NAMES, Gpu, find_gpu

    bandwidth, memory, network = (options[key] for key in ("bandwidth", "memory", "network"))
    if name and "," in name:
        raise InputError(f"--gpu {name}: a budget is for one GPU; `size` takes several")
    gpu = find_gpu(name) if name else own
    if gpu is None and (bandwidth or memory):
        gpu = Gpu(name or "your GPU")
    if gpu is None and name:
        raise InputError(f"--gpu {name}: is not known; give --bandwidth and --memory, or one of {', '.join(GPU_NAMES)}")
    if gpu and bandwidth:
        gpu = gpu._replace(bytes_per_second=bandwidth * 1e9)
    if gpu and memory:
        gpu = gpu._replace(memory_bytes=round(memory * GIB), reserved_bytes=0)
    if gpu and options["teraflops"]:
        gpu = gpu._replace(flops_per_second=options["teraflops"] * 1e12)
    if gpu and network:
        gpu = gpu._replace(network_bytes_per_second=network * 1e9)
    if options["max_requests"] and options["max_tokens"] and options["max_tokens"] < options["max_requests"]:
        raise InputError("--max-tokens is below --max-requests, and an engine needs a token for each request")
    stated = {key: options[key] for key in ("memory_share", "max_requests", "max_tokens") if options[key]}
    if options["launch_us"] is not None:
        stated["launch_ns"] = options["launch_us"] * 1000
    return Machine(gpu, **stated)
