"""Reads the emulated GPU's own log of launches, which the probe's counts are held against."""

from collections import Counter


def served_lines(directory):
    """By rank, the fields of each line between the marks `serving` and `served`."""
    ranks = {}
    for path in directory.glob("device.*"):
        lines = [line.split("\t") for line in path.read_text().splitlines()]
        marks = {fields[0]: at for at, fields in enumerate(lines)}
        if "serving" in marks:
            ranks[int(lines[marks["serving"]][1])] = lines[marks["serving"] + 1 : marks["served"]]
    return ranks


def counts(lines):
    """For decode steps and for those with a prompt, under the report's names."""
    sums, phase = {"decode": Counter(), "prompt": Counter()}, "prompt"
    for how, *fields in lines:
        if how == "step":
            phase = fields[0]
            sums[phase]["steps"] += 1
        elif how in ("direct", "graph"):
            sums[phase]["kernels" if fields[0] == "kernel" else "copies"] += 1
            sums[phase]["graph_kernels"] += (how, fields[0]) == ("graph", "kernel")
    return sums
