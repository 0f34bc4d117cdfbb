"""Opens what a verb was given: a run, or a recording or plan to be imported on the fly."""

from collections.abc import Sequence
from os.path import isfile
from pathlib import Path
from tempfile import TemporaryDirectory

from ledgerprobe.cli.common import tell
from ledgerprobe.errors import InputError
from ledgerprobe.sources.timing.windows import read_windows
from ledgerprobe.store.directory import MANIFEST, STREAM_PATTERN
from ledgerprobe.store.reader import Run, read_run


def open_run(paths: Sequence[Path], life: int | None = None) -> Run:
    if not all(isfile(path) or _is_directory_to_import(path) for path in paths):
        read_windows(run := read_run(paths, life))
        return run
    from ledgerprobe.sources.importing import ImportOptions, import_recordings
    from ledgerprobe.store.records.trace import Assumptions

    with TemporaryDirectory() as scratch:
        for note in import_recordings(paths, Path(scratch), ImportOptions(Assumptions())):
            tell(note)
        run = read_run([Path(scratch)])
    if life not in (None, 1):
        raise InputError(f"{paths[0]}: has no life {life}; its last is 1")
    run.directories = list(paths)
    return run


def _is_directory_to_import(path: Path) -> bool:
    """It holds files, and none is a run's."""
    files = [entry for entry in path.glob("*") if isfile(entry)]
    return bool(files) and not any(file.name == MANIFEST or file.match(STREAM_PATTERN) for file in files)
