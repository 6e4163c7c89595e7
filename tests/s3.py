"""moto's S3 server on 127.0.0.1, behind a gate that records each request and can fail it."""

import itertools
import logging
import re
import threading
from contextlib import contextmanager
from typing import NamedTuple

import pytest

_NUMBERS = itertools.count()


class Request(NamedTuple):
    method: str
    path: str
    sent: int
    """The bytes of the answer."""


def refusal(start_response, status, code, message="No."):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    start_response(status, [("Content-Type", "application/xml")])
    return [body]


class S3:
    SECRET = "a-secret/that+must-not-show"

    def __init__(self):
        import boto3
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.requests, self.gate = [], None
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.port}",
            "AWS_ACCESS_KEY_ID": "a-test-key-id",
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that it is minitrain which tries again
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        }
        endpoint = self.environment["AWS_ENDPOINT_URL"]
        self.client = boto3.Session("test", "test", region_name="us-east-1").client(
            "s3", endpoint_url=endpoint
        )

    def _answer(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        is_ours = "a-test-key-id" not in environ.get("HTTP_AUTHORIZATION", "")
        if not is_ours and self.gate and (fault := self.gate(method, path)):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            return refusal(start_response, *fault)
        body = b"".join(self._moto(environ, start_response))
        if not is_ours:
            self.requests.append(Request(method, path, len(body)))
        return [body]

    def new_bucket(self):
        self.bucket, self.requests, self.gate = f"bucket-{next(_NUMBERS)}", [], None
        self.client.create_bucket(Bucket=self.bucket)
        self.url = f"s3://{self.bucket}/run"

    def sizes(self, prefix=""):
        """Of the objects under `url`."""
        found = self.client.list_objects_v2(Bucket=self.bucket, Prefix=f"run/{prefix}")
        return {x["Key"].removeprefix("run/"): x["Size"] for x in found.get("Contents", [])}

    def steps(self):
        """The folders that begin with step-."""
        return sorted({name.split("/")[0] for name in self.sizes("step-")})

    def read(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=f"run/{name}")["Body"].read()

    def write(self, name, data):
        self.client.put_object(Bucket=self.bucket, Key=f"run/{name}", Body=data)

    def download(self, prefix, folder):
        for name in self.sizes(f"{prefix}/"):
            (path := folder / name.removeprefix(f"{prefix}/")).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(self.read(name))
        return folder

    @contextmanager
    def failing(self, pattern, status="403 Forbidden", code="AccessDenied", message="No."):
        """Each request whose method and path match."""
        self.gate = lambda method, path: (
            re.search(pattern, f"{method} {path}") and (status, code, message)
        )
        try:
            yield
        finally:
            self.gate = None


@pytest.fixture(scope="session")
def s3_server():
    pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    yield (server := S3())
    server.server.shutdown()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3_server.new_bucket()
    return s3_server
