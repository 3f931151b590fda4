#!/bin/sh
# Builds what `make test-suites` needs under .venv/suites: a scientist's environment, and CPython's own tests.
set -eu
cd "$(dirname "$0")/.."
suites=.venv/suites
export UV_NATIVE_TLS=1

.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python "$suites/caller"
.venv/bin/uv pip install --quiet --python "$suites/caller" --editable . \
    'dask[array]' huggingface-hub ipykernel onnxruntime optuna pandas scikit-learn 'tokenizers<1' \
    snakemake snakemake-executor-plugin-cluster-sync

cd "$suites"
apt-get download -qq -o "APT::Sandbox::User=$(id -un)" libpython3.11-testsuite
dpkg -x libpython3.11-testsuite_*.deb debian
mkdir -p cpython
cp debian/usr/lib/python3.11/test/test_concurrent_futures.py cpython/
rm -r debian libpython3.11-testsuite_*.deb
