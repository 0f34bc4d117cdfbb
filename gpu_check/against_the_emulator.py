"""Holds the emulated GPU's attributes and kernels against the real one's."""

from collections import Counter
from pathlib import Path
from typing import Any

from ledgerprobe.doctor.trials import Check, check
from ledgerprobe.emulator.profiles import PROFILES
from ledgerprobe.ledger.rules.kernels import KernelRules, function_name
from ledgerprobe.sources.input_file import InputFile
from ledgerprobe.sources.trace.kineto.reader import read_kineto

_MEMORY_TOLERANCE = 0.01  # What CUDA keeps for itself changes with the driver.


def nearest_profile(device: dict[str, Any]) -> str | None:
    """The GPU's own, or else one for which PyTorch has the same kernels."""
    for field in ("driver_name", "compute_capability"):
        for name, profile in PROFILES.items():
            if getattr(profile, field) == device[field]:
                return name
    return None


def check_profile(device: dict[str, Any]) -> Check:
    name = nearest_profile(device)
    if name is None or PROFILES[name].driver_name != device["driver_name"]:
        return Check("profile", "measured", "the emulator has no profile of this GPU; these would make one", device)
    differences = []
    for field, real in device.items():
        emulated = getattr(PROFILES[name], field)
        is_near = field == "memory_mib" and abs(real - emulated) <= _MEMORY_TOLERANCE * real
        if real not in (None, emulated) and not is_near:
            differences.append(f"{field} is {real}, and {emulated} in the profile")
    return check("profile", not differences, "; ".join(differences) or f"the attributes are those of {name}", device)


def check_kernels(mode: str, real_trace: Path, emulated_trace: Path) -> Check:
    """cuBLAS's kernels are not emulated, so of GEMMs only the number counts, and a real one may be several."""
    (real, real_gemms), (emulated, emulated_gemms) = _kernels_in(real_trace), _kernels_in(emulated_trace)
    figures = {"only_real": real - emulated, "only_emulated": emulated - real, "real_gemms": real_gemms}
    detail = (
        f"{(real & emulated).total()} of the GPU's {real.total()} kernels are among the emulator's "
        f"{emulated.total()}, besides {real_gemms.total()} of cuBLAS for {emulated_gemms.total()} GEMMs"
    )
    if differing := [*(real - emulated), *(emulated - real)]:
        detail += f"; they differ in {function_name(differing[0])}"
    agrees = bool(real) and real == emulated and real_gemms.total() >= emulated_gemms.total()
    return check(f"{mode}: kernels", agrees, detail, figures)


def _kernels_in(trace: Path) -> tuple[Counter[str], Counter[str]]:
    """By their whole names: those that are not GEMMs, and those that are."""
    rules, others, gemms = KernelRules(), Counter[str](), Counter[str]()
    for recording in read_kineto(InputFile(trace)):
        for event in recording.timeline.events if recording.timeline else ():
            if event.activity.kind == "kernel":
                name = event.activity.name
                is_gemm = "gemm" in rules.family(name).terms and not name.startswith("triton_")
                (gemms if is_gemm else others)[name] += 1
    return others, gemms
