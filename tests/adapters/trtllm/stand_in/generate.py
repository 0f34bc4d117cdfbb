"""generate.py OUTPUT_JSON '[{"model": ..., "requests": [...], other LLM arguments}, ...]'"""

import json
import os
import sys

from tensorrt_llm.llmapi.llm import LLM

if __name__ == "__main__":
    results = []
    for arguments in json.loads(sys.argv[2]):
        requests = arguments.pop("requests")
        result = LLM(**arguments).generate(requests)
        results.append({"tokens": result["tokens"], "in_a_worker": result["pid"] != os.getpid()})
    with open(sys.argv[1], "w") as output:
        json.dump(results, output)
