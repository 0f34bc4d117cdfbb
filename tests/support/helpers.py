"""Calls the command line as a user would."""

import io
import json
import os
import socket
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import jsonschema

from ledgerprobe.cli import main

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
BYTE_COLUMNS = ("weight_bytes", "activation_bytes", "kv_bytes")


def clean_environment(extra=None):
    """Without the settings that would send a test's spans, or its run, somewhere of the developer's."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "LEDGERPROBE_"))}
    return {**kept, **{name: str(value) for name, value in (extra or {}).items()}}


def _in_this_process(command):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err, patch("sys.argv", command):
        try:
            main()
            status = 0
        except SystemExit as leaving:
            status = leaving.code
    return subprocess.CompletedProcess(command, status, out.getvalue(), err.getvalue())


def ledgerprobe(*arguments, env=None, status=0, **options):
    """Verbs that start no command run in this process, which is many times quicker."""
    command = [str(BIN / "ledgerprobe"), *map(str, arguments)]
    if arguments[0] in ("run", "warm-cold") or env or options:
        result = subprocess.run(command, env=clean_environment(env), capture_output=True, text=True, **options)
    else:
        result = _in_this_process(command)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def checked_json(text, schema):
    document = json.loads(text)
    definitions = json.loads((ROOT / "docs/schema.json").read_text())["$defs"]
    jsonschema.Draft202012Validator({"$defs": definitions, "$ref": f"#/$defs/{schema}"}).validate(document)
    return document


def report(*arguments):
    return checked_json(ledgerprobe("report", *arguments, "--format", "json").stdout, "report")


def explained_requests(run, request_id):
    done = ledgerprobe("explain", run, "--request", request_id, "--format", "json")
    return checked_json(done.stdout, "explain_request")["requests"]


def diff(*arguments, status=0):
    return checked_json(ledgerprobe("diff", *arguments, "--format", "json", status=status).stdout, "diff")


def select(rows, term=None, **wanted):
    return [
        row
        for row in rows
        if all(row[name] == value for name, value in wanted.items()) and (term is None or term in row["terms"])
    ]


def total(rows, *columns):
    return sum(row[column] for row in rows for column in columns or BYTE_COLUMNS)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
