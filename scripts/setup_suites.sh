#!/bin/sh
# Builds what `make test-suites` needs under .venv/suites: a scientist's environment, and CPython's own tests.
set -eu
cd "$(dirname "$0")/.."
suites=.venv/suites
export UV_NATIVE_TLS=1
