"""A resident program that adds its set-up to each input."""

import json
import os
import sys

if __name__ == "__main__":
    offset = json.loads(input())["setup"] or 0
    for item in map(json.loads, sys.stdin):
        print("a line of log")
        match item["input"]:
            case "exit":
                sys.exit(9)
            case int(number):
                answer = {"value": {"sum": number + offset, "pid": os.getpid()}}
            case _:
                answer = {"error": "not a number"}
        print(json.dumps({"index": item["index"], **answer}), flush=True)
