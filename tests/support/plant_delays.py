"""plant_delays.py COMMAND...: starts a server, plants what makes requests slow, and stops it.

It leaves metrics.txt, and answers.json with each request's id, `usage` and times, by the part that it plays.
The server must have a cache of about 4,096 tokens, and run 128 tokens a step.
"""

import http.client
import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from ledgerprobe.launcher.server import server_of

command = sys.argv[1:]
server, answers, choose, pool = server_of(command, None), {}, random.Random(0), ThreadPoolExecutor(16)
# Each of these takes a way through the sampler that the engine's warm-up may have left out.
UNUSUAL = {"logprobs": 17, "temperature": 0.7, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}


def words(count):
    return choose.choices(range(100, 9000), k=count)


def ask(part, prompt, tokens, has_begun=None, hangs_up=False, **options):
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}} | options
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=600)
    answer, sent_ns = answers.setdefault(part, {}), time.perf_counter_ns()
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    for line in response:
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            answer.setdefault("id", event["id"])
            answer["text"] = answer.get("text", "") + "".join(choice["text"] for choice in event["choices"])
            answer.setdefault("ttft_ns", time.perf_counter_ns() - sent_ns)
            answer.update(usage=event.get("usage"), latency_ns=time.perf_counter_ns() - sent_ns)
            if has_begun:
                has_begun.set()
            if hangs_up:
                break
    response.close(), connection.close()


def beside(part, tokens, action):
    """A request that has begun to answer before the action starts."""
    has_begun = threading.Event()
    bystander = pool.submit(ask, part, words(20), tokens, has_begun)
    assert has_begun.wait(600)
    action()
    bystander.result()


def crowd(name, count, prompt, tokens):
    for asked in [pool.submit(ask, f"{name} {number}", words(prompt), tokens) for number in range(count)]:
        asked.result()


with subprocess.Popen(command) as process:
    try:
        while not server.is_ready():
            assert process.poll() is None
            time.sleep(0.5)
        model = json.loads(server.call("/v1/models"))["data"][0]["id"]
        beside("warm-up", 100, lambda: ask("long warm-up", words(600), 4))
        crowd("warm-up", 4, 100, 100)
        ask("alone", shared := words(100), 41)
        ask("repeats a prefix", shared + words(30), 7)
        ask("two choices", words(20), 5, n=2, temperature=1)
        beside("beside the long prompt", 600, lambda: ask("long prompt", words(3000), 2))
        crowd("crowd", 4, 500, 900)
        beside("beside the compile", 600, lambda: ask("unusual", words(37), 3, **UNUSUAL))
        ask("one token", prompt := words(20), 1, skip_special_tokens=False)
        ask("stop string", prompt, 3000, skip_special_tokens=False, stop=[answers["one token"]["text"]])
        ask("hangs up", words(20), 3000, hangs_up=True)
        time.sleep(1)
        Path("metrics.txt").write_bytes(server.call("/metrics"))
        ask("just before the end", words(20), 10)
        Path("answers.json").write_text(json.dumps(answers))
    finally:
        process.terminate()
