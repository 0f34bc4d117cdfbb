"""Records the runs that are still missing, and then writes the atlas. It can be stopped and started again.

With an argument, only the entries whose commands have that text are recorded, and the others keep their rows.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from atlas.cache_states import COLD_AND_WARM, record_cold_and_warm, runs_of
from atlas.commands import answer
from atlas.entries import AT_FULL_DEPTH, ENTRIES, TITLES, entry
from atlas.ledgers import emulated_rows, planned_rows
from atlas.picture import draw
from atlas.real_server import BESIDE_IT, MODEL, real_server_rows
from atlas.rendering import DOCS, PAGES, atlas_page, render
from atlas.scaling import differences
from atlas.starts import RUNS, StartFailed
from atlas.tables import AtlasEntry, entries_of, read_csv, write_csv
from atlas.trials import EAGER, NO_CUSTOM_OPERATORS, TRIALS, trial_row

_ENGINES_AT_ONCE = 2


def record_missing(pool: ThreadPoolExecutor) -> list[str]:
    """Returns the failures."""
    tried = (start for trial in TRIALS for start in (trial.without, trial.with_))
    starts = (*ENTRIES, *BESIDE_IT, *AT_FULL_DEPTH, *AT_FULL_DEPTH.values(), *tried)
    jobs = {start.command: partial(start.record, start.run) for start in starts if not start.run.exists()}
    for start in COLD_AND_WARM:
        if not runs_of(start)[-1].exists():
            jobs[f"{start.command}, cold and warm"] = partial(record_cold_and_warm, start)

    def attempt(number: int, title: str, job: Callable[[], None]) -> str | None:
        print(f"{number} of {len(jobs)}: {title}", flush=True)
        try:
            job()
        except StartFailed as failure:
            return str(failure)
        return None

    RUNS.mkdir(parents=True, exist_ok=True)
    return list(filter(None, pool.map(attempt, range(1, len(jobs) + 1), jobs, jobs.values())))


def write_atlas(pool: ThreadPoolExecutor) -> None:
    planned = (entry(model, "vllm") for model in TITLES)
    ledgers = (*pool.map(emulated_rows, ENTRIES), *pool.map(planned_rows, planned))
    write_csv(DOCS / "atlas.csv", [row for rows in ledgers for row in rows])
    write_csv(DOCS / "real-server.csv", real_server_rows())
    write_csv(DOCS / "advice-tried.csv", list(pool.map(trial_row, TRIALS)))
    entries = entries_of(read_csv(DOCS / "atlas.csv"))
    draw(entries, DOCS / "atlas.png")
    plain, eager = (AtlasEntry(rows) for rows in pool.map(emulated_rows, (NO_CUSTOM_OPERATORS, EAGER)))
    cold_and_warm = [answer("diff", *runs_of(start)) for start in COLD_AND_WARM]
    # The CSV files lack these runs, so their part is kept filled in, and the page can be written again without them.
    filled = render("fusion-and-cache.md", entries=entries, plain=plain, eager=eager, cold_and_warm=cold_and_warm)
    (PAGES / "fusion-and-cache.filled.md").write_text(filled)
    (DOCS / "atlas.md").write_text(atlas_page())


def write_entries(text: str) -> None:
    rows = {entry.facts["command"]: entry.rows for entry in entries_of(read_csv(DOCS / "atlas.csv"))}
    RUNS.mkdir(parents=True, exist_ok=True)
    for start in (*ENTRIES, *BESIDE_IT):
        if text in start.command and not start.run.exists():
            start.record(start.run)
    for start in ENTRIES:
        if text in start.command:
            rows[start.command] = emulated_rows(start)
    if text in MODEL:
        write_csv(DOCS / "real-server.csv", real_server_rows())
    for model in TITLES:  # Plans take only seconds, so all are made again.
        planned = planned_rows(entry(model, "vllm"))
        rows[planned[0]["command"]] = planned
    commands = dict.fromkeys((*(start.command for start in ENTRIES), *rows))
    write_csv(DOCS / "atlas.csv", [row for command in commands for row in rows[command]])
    draw(entries_of(read_csv(DOCS / "atlas.csv")), DOCS / "atlas.png")
    (DOCS / "atlas.md").write_text(atlas_page())


def main() -> None:
    if sys.argv[1:]:
        write_entries(sys.argv[1])
        return
    with ThreadPoolExecutor(_ENGINES_AT_ONCE) as pool:
        if failures := record_missing(pool):
            sys.exit("\n".join(failures))
        found = pool.map(lambda scaled: differences(scaled.run, AT_FULL_DEPTH[scaled].run), AT_FULL_DEPTH)
        for scaled, lines in zip(AT_FULL_DEPTH, found, strict=True):
            if lines:
                sys.exit("\n  ".join((f"{scaled.command} differs from the whole model:", *lines)))
        write_atlas(pool)


if __name__ == "__main__":
    main()
