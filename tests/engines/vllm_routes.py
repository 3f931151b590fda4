"""Runs under vLLM's interpreter. Prints the status of some routes behind its middleware, by key."""

import json
import sys

from fastapi import FastAPI
from fastapi.testclient import TestClient
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware
from vllm_judge import parser

app, routes = FastAPI(), ("/health", "/v1/models", "/invocations")
for route in routes:
    app.get(route)(lambda: None)
init_entrypoints_middleware(parser.parse_args(json.load(sys.stdin)), app, ())
keys = [{"Authorization": f"Bearer {key}"} for key in ("wrong", "right")]
print(
    json.dumps(
        {route: [TestClient(app).get(route, headers=each).status_code for each in keys] for route in routes}
    )
)
