"""moto's S3 on loopback, behind a gate at which a test can watch, hold or fail each request."""

import hashlib
import json
import logging
import re
import threading
import uuid

import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SECRET = "made-up/secret+key-0123456789"


class Store:
    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.backend.create_bucket(self.bucket, "us-east-1")
        self.url = f"s3://{self.bucket}/run"
        self.before = lambda method, path: None
        self.is_down, self.faults = False, []
        self.lock = threading.RLock()

    def __call__(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        if self.before(method, path) or self.is_down:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>it is down</Message></Error>"]
        with self.lock:
            answer = list(self.moto(request, respond))
            if method != "GET":  # a kill might follow any request
                self.faults += [f"after {method} {path}: {each}" for each in self.damage()]
        return answer

    def objects(self, prefix="run/"):
        with self.lock:
            keys = self.backend.get_bucket(self.bucket).keys
            return {k.removeprefix(prefix): keys[k].value for k in keys if k.startswith(prefix)}

    def put(self, key, content):
        with self.lock:
            self.backend.put_object(self.bucket, key, content)

    def files(self):
        """What the manifest lists, with None for a file that is not as it says."""
        objects = self.objects()
        manifests = [name for name in objects if re.fullmatch(r".mirror/manifest-\d.json", name)]
        listed = json.loads(objects[max(manifests)])["files"] if manifests else {}
        found = {
            name: objects.get(f".mirror/files/{each['aside']}" if each["aside"] else name)
            for name, each in listed.items()
        }
        return {
            name: content
            if content is not None and hashlib.sha256(content).hexdigest() == listed[name]["sha256"]
            else None
            for name, content in found.items()
        }

    def steps(self):
        names = (name.split("/") for name in self.files() if name.startswith("checkpoints/"))
        return sorted({int(parts[1].removeprefix("step-")) for parts in names})

    def damage(self):
        files = self.files()
        yield from (f"{name} is not whole" for name, content in files.items() if content is None)
        for name, content in files.items():
            if name.endswith("/checksums.json") and content:
                needed = (name.replace("checksums.json", each) for each in json.loads(content))
                yield from (f"{each} is not listed" for each in needed if each not in files)
        if recorded := json.loads(files.get("run.json") or "{}").get("checkpoint"):
            yield from ["its checkpoint is gone"] * (max(self.steps(), default=0) < recorded)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("REGKIT_MIRROR_TIMEOUT", "8")


@pytest.fixture
def store(project, monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, store := Store(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        "AWS_ACCESS_KEY_ID": "made-up-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store.secret, store.key = SECRET, f"mirror={store.url}"
    yield store
    store.before = lambda method, path: None
    server.shutdown()
    assert not store.faults
