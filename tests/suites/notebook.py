"""A scientist's cells in a real IPython kernel. Each compares the fleet's result with the local one.

The kernel sees its environment at a path that the daemons do not, so each member builds a copy.
"""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.fleet.harness import Fleet, wait_until

CALLER = Path(sys.prefix, "suites/caller")
_BUILD_SECONDS = 600
# Runs each line of its input, a JSON string, as a cell, and answers with a line.
_FRONT_END = """
import json, sys
from jupyter_client.manager import KernelManager
manager = KernelManager(transport="ipc")
manager.start_kernel()
kernel = manager.client()
kernel.wait_for_ready()
for line in sys.stdin:
    seen = []
    reply = kernel.execute_interactive(json.loads(line), output_hook=seen.append)["content"]
    printed = "".join(each["content"]["text"] for each in seen if each["msg_type"] == "stream")
    print(json.dumps([reply["status"], printed + "\\n".join(reply.get("traceback", ()))]), flush=True)
manager.shutdown_kernel(now=True)
"""


class Notebook:
    def __init__(self, fleet: Fleet, place: Path) -> None:
        self.fleet = fleet
        enter = 'mount --bind "$0" "$1" && exec "$1/bin/python" -c "$2"'
        argv = "unshare", "--map-root-user", "--mount", "sh", "-c", enter, CALLER, place, _FRONT_END
        self._kernel = fleet.spawn(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def start(self, cell: str) -> None:
        print(json.dumps(cell), file=self._kernel.stdin, flush=True)

    def finish(self) -> str:
        status, printed = json.loads(self._kernel.stdout.readline())
        assert status == "ok", printed
        return printed

    def run(self, cell: str) -> str:
        self.start(cell)
        return self.finish()


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("lab")) as fleet:
        fleet.env["HOME"] = str(tmp_path_factory.mktemp("home"))
        fleet.start("a", "b", "c", cpus=1)
        book = Notebook(fleet, tmp_path_factory.mktemp("environment"))
        book.run(f"import numpy as np, pandas as pd\nfrom meshd import Client\nfleet = Client({fleet.url!r})")
        yield book


def test_a_closure_over_a_data_frame(notebook):
    printed = notebook.run("""
import sys
frame = pd.DataFrame({"site": np.arange(200_000) % 7, "level": np.random.default_rng(0).normal(size=200_000)})
def summary(site):
    print("site", site, "in", sys.prefix)
    return frame[frame.site == site].describe()
for site, remote in enumerate(fleet.map(summary, range(7))):
    pd.testing.assert_frame_equal(remote, frame[frame.site == site].describe())
""")
    assert printed.count("meshd/environments") == 7


def test_a_grid_search_through_the_loss_of_the_leader(notebook):
    fleet, earlier = notebook.fleet, {each["id"] for each in notebook.fleet.api("jobs")["jobs"]}
    notebook.start("""
import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
def scores(n_jobs):
    grid = {"C": [0.1, 1, 10, 100], "gamma": [1e-4, 1e-3, 1e-2]}
    search = GridSearchCV(SVC(), grid, n_jobs=n_jobs)
    return search.fit(*load_digits(return_X_y=True)).cv_results_["mean_test_score"]
with joblib.parallel_config(backend=fleet.joblib_backend()):
    remote = scores(-1)
np.testing.assert_array_equal(remote, scores(1))
""")

    def under_way():
        jobs = fleet.api("jobs")["jobs"]
        return any(each["id"] not in earlier and each["succeeded"] > 2 and each["running"] for each in jobs)

    wait_until(under_way, "the search to be under way", _BUILD_SECONDS)
    fleet.leader().kill()
    notebook.finish()


def test_an_optuna_study_that_asks_and_tells(notebook):
    notebook.run("""
import optuna
def tried(evaluate):
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=1))
    for _ in range(10):
        trials = [study.ask({"x": optuna.distributions.FloatDistribution(-5, 5)}) for _ in range(4)]
        values = evaluate(lambda x: np.cos(x) + x * x / 9, [each.params["x"] for each in trials])
        for trial, value in zip(trials, values):
            study.tell(trial, value)
    return [(each.params, each.value) for each in study.trials]
with fleet.executor() as pool:
    assert tried(lambda f, xs: [each.result() for each in [pool.submit(f, x) for x in xs]]) == tried(map)
""")


def test_a_dask_array(notebook):
    notebook.run("""
import dask.array as da
x = da.random.default_rng(0).normal(size=(2000, 2000), chunks=500)
graph = (x @ x.T).mean(axis=0)
with fleet.executor() as pool:
    np.testing.assert_allclose(graph.compute(scheduler=pool), graph.compute(scheduler="sync"))
""")


def test_a_sentence_encoder(notebook):
    notebook.run("""
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
import onnxruntime
name = "Xenova/all-MiniLM-L6-v2"
model = open(hf_hub_download(name, "onnx/model.onnx"), "rb").read()
tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
tokenizer.enable_padding()
def embed(model, texts):
    encoded = tokenizer.encode_batch(texts)
    ids, mask = (np.array([getattr(each, key) for each in encoded]) for key in ("ids", "attention_mask"))
    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    states = onnxruntime.InferenceSession(model).run(None, given)[0]
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
groups = [[f"Sample {n} came from site {n % 7}." for n in range(at, at + 250)] for at in range(0, 3000, 250)]
shared = fleet.put(model)
remote = np.vstack(list(fleet.map(lambda texts: embed(shared, texts), groups)))
assert remote.shape == (3000, 384)
np.testing.assert_allclose(remote, np.vstack([embed(model, each) for each in groups]), atol=1e-5)
""")


def test_a_large_array_reaches_each_member_once(notebook):
    def sent():
        """The bytes that the loopback device has carried."""
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    notebook.run("array = np.arange(1 << 27, dtype=np.int64)\nshared = fleet.put(array)")
    before = sent()
    notebook.run("""
with fleet.executor() as pool:
    calls = [pool.submit(lambda data, n: int(data[n::100].sum()), shared, n) for n in range(100)]
assert [each.result() for each in calls] == [array[n::100].sum() for n in range(100)]
""")
    running = sum(each.running for each in notebook.fleet.daemons.values())
    # It goes to the leader and from there to the store, and then to each member.
    print(f"{(copies := (sent() - before) / 2**30):.2f} GiB moved, with {running} members")
    assert copies < 3.5 + running
