"""Loading through huggingface_hub, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import threading

import pytest

import lampjax as lj
from tests.models.cases import DATA
from tests.nn.values import random_params

huggingface_hub = pytest.importorskip("huggingface_hub")

NAME, FIRST, SECOND = "some/model", "1" * 40, "2" * 40
EMBEDDER, LLAMA = DATA / "saved/version1/embedder", DATA / "cases/llama-generate"
FEATURES = DATA / "cases/bert-features"


class Hub(http.server.HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        #: The folder of each commit, and the commit of each branch.
        self.commits, self.branches = {}, {"main": FIRST}
        #: By file, or "*" for all: a status and an error code, or None to drop the connection.
        self.failures = {}
        self.absent = (404, "EntryNotFound")
        self.on_request = lambda name: None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if self.path.startswith("/api/"):
            return self.describe_repository()
        revision, name = self.path.removeprefix(f"/{NAME}/resolve/").split("/", 1)
        commit = hub.branches.get(revision, revision)
        hub.on_request(name)
        if failures := [hub.failures[x] for x in (name, "*") if x in hub.failures]:
            return failures[0] and self.answer(*failures[0])
        if commit not in hub.commits:
            return self.answer(404, "RevisionNotFound")
        if not (path := hub.commits[commit] / name).is_file():
            return self.answer(*hub.absent, commit=commit)
        return self.answer(200, commit=commit, body=path.read_bytes())

    do_HEAD = do_GET

    def describe_repository(self):
        value = {"id": NAME, "sha": FIRST}
        if "/tree/" in self.path:
            files = self.server.commits[FIRST].iterdir()
            value = [{"type": "file", "path": x.name, "size": 1, "oid": "0"} for x in files]
        self.answer(200, body=json.dumps(value).encode())

    def answer(self, status, code=None, commit=None, body=b""):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "Content-Length": str(len(body))}
        for key, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
            if value:
                self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # It waits between its retries.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    "folder, name, failure",
    [
        (EMBEDDER, "modules.json", (503,)),
        (DATA / "embedders/dense", "modules.json", (429,)),
        (DATA / "embedders/dense", "sentence_bert_config.json", (403,)),
        (LLAMA, "generation_config.json", (500,)),
        (LLAMA, "generation_config.json", None),
        (LLAMA, "model.safetensors", (503,)),
    ],
)
def test_a_failure_is_not_an_absent_file(folder, name, failure, hub):
    hub.commits[FIRST], hub.failures[name] = folder, failure
    with pytest.raises(ConnectionError, match=f"{name}.*{failure[0] if failure else 'reached'}"):
        lj.models.load(NAME)
    hub.failures.clear()
    assert lj.models.load(NAME) == lj.models.load(folder)


@pytest.mark.parametrize("absent", [(404, "EntryNotFound"), (404,)], ids=["hub", "mirror"])
@pytest.mark.parametrize("folder", [FEATURES, EMBEDDER], ids=["features", "shards"])
def test_the_cache_knows_the_answers_of_an_earlier_load(folder, absent, hub, monkeypatch):
    hub.commits[FIRST], hub.absent, wanted = folder, absent, lj.models.load(folder)
    assert lj.models.load(NAME) == wanted
    hub.failures["*"] = (503,)
    assert lj.models.load(NAME) == wanted
    go_offline(monkeypatch)
    assert lj.models.load(NAME) == lj.models.load(NAME, revision=FIRST) == wanted


def test_offline_a_file_that_was_never_asked_for_is_not_absent(hub, monkeypatch):
    hub.commits[FIRST] = DATA / "embedders/dense"
    features = lj.models.load(NAME, task="features")
    go_offline(monkeypatch)
    with pytest.raises(ConnectionError, match=f"modules.json.*pass a folder: .*{FIRST}"):
        lj.models.load(NAME)
    assert lj.models.load(NAME, task="features") == features


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="an older client")
def test_offline_a_download_of_the_whole_repository_is_enough(hub, monkeypatch):
    hub.commits[FIRST] = FEATURES
    huggingface_hub.snapshot_download(NAME, endpoint=huggingface_hub.constants.ENDPOINT)
    go_offline(monkeypatch)
    assert lj.models.load(NAME) == lj.models.load(FEATURES)


@pytest.mark.parametrize(
    "name, failure, error, message",
    [
        ("*", (401, "GatedRepo"), PermissionError, "gated.*log in"),
        ("modules.json", (403, "GatedRepo"), PermissionError, "gated.*log in"),
        ("*", (401, "RepoNotFound"), FileNotFoundError, "private repository log in"),
        ("*", (404, "RevisionNotFound"), FileNotFoundError, "no branch, tag or commit 'main'"),
    ],
)
def test_refusals_name_the_repair(name, failure, error, message, hub):
    hub.commits[FIRST], hub.failures[name] = FEATURES, failure
    with pytest.raises(error, match=message):
        lj.models.load(NAME, revision="main")


@pytest.mark.parametrize("branch", [None, "other"])
def test_all_files_come_from_one_commit(branch, hub, tmp_path, monkeypatch):
    model, params = lj.models.load(EMBEDDER)
    monkeypatch.setattr("lampjax.models.hub.saving.SHARD_BYTES", 3000)
    lj.models.save(tmp_path / "second", model, newer := random_params(model))
    hub.commits = {FIRST: EMBEDDER, SECOND: tmp_path / "second"}
    hub.branches = {branch or "main": FIRST}

    def commit_between_shards(name):
        if name.startswith("model-00001"):
            hub.branches[branch or "main"] = SECOND

    hub.on_request = commit_between_shards
    assert lj.models.load(NAME, revision=branch) == (model, params)
    assert lj.models.load(NAME, revision=branch) == (model, newer)


def test_an_adapter_comes_from_one_commit(hub):
    first = DATA / "adapters/llama-generate"
    hub.commits, base = {FIRST: first, SECOND: DATA / "adapters/t5-gated"}, lj.models.load(LLAMA)
    hub.on_request = lambda name: hub.branches.update(main=SECOND)
    assert lj.models.load_adapter(NAME, *base) == lj.models.load_adapter(first, *base)
