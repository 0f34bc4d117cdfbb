"""use_server.py COMMAND...: starts a server, uses it, has `attach` profile it twice, and stops it."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

from ledgerprobe.launcher.server import server_of

command = sys.argv[1:]
server = server_of(command, None)
with subprocess.Popen(command) as process:
    try:
        while not server.is_ready():
            assert process.poll() is None
            time.sleep(0.5)
        server.send_workload()
        with suppress(HTTPError):  # Only SGLang has this route, and its grammar may refuse the emulated GPU's token.
            params = {"max_new_tokens": 4, "regex": "[ -~]+"}
            server.call("/generate", {"text": "A grammar makes sampling wait", "sampling_params": params})
        attach = ["ledgerprobe", "attach", server.url, "--send-requests"]
        outcomes = [
            subprocess.run([*attach, "-o", name, "--steps", steps], capture_output=True, text=True)
            for name, steps in (("attached", "200"), ("cut-short", "10"))
        ]
        Path("attaches.json").write_text(json.dumps([(done.returncode, done.stderr) for done in outcomes]))
    finally:
        process.terminate()
