"""A stand-in for the Hugging Face Hub on the loopback interface, which the real client uploads to."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_standInToken"


class Hub(BaseHTTPRequestHandler):
    """One repository, me/model. Weights travel by LFS, as they do to the real Hub without Xet."""

    def do_GET(self):
        hub = self.server
        self.reply({"id": "me/model", "private": hub.private, "siblings": [{"rfilename": name} for name in hub.files]})

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        assert self.headers["Authorization"] == f"Bearer {TOKEN}"
        if self.path == "/api/repos/create":
            existed = hub.private is not None
            hub.private = hub.private if existed else json.loads(body)["visibility"] == "private"
            self.reply({"url": f"{hub.url}/me/model"}, 409 if existed else 200)
        elif self.path == "/api/models/me/model/preupload/main":
            modes = {
                file["path"]: file["path"].endswith((".safetensors", ".gguf")) for file in json.loads(body)["files"]
            }
            files = [{"path": name, "uploadMode": "lfs" if large else "regular"} for name, large in modes.items()]
            self.reply({"files": [file | {"shouldIgnore": False} for file in files]})
        elif self.path == "/me/model.git/info/lfs/objects/batch":
            wanted = json.loads(body)["objects"]
            self.reply(
                {"objects": [one | {"actions": {"upload": {"href": f"{hub.url}/{one['oid']}"}}} for one in wanted]}
            )
        elif self.path == "/api/models/me/model/commit/main":
            self.reply({"error": "The quota is used up"}, 403) if hub.full else self.commit(body)
        else:
            self.reply({}, 200 if self.path == "/api/validate-yaml" else 404)

    def commit(self, body):
        hub = self.server
        for change in map(json.loads, body.splitlines()):
            kind, file = change["key"], change["value"]
            if kind == "deletedFile":
                del hub.files[file["path"]]
            elif kind != "header":
                hub.files[file["path"]] = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
        self.reply({"commitUrl": f"{hub.url}/me/model/commit/1", "commitOid": "1"})

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def reply(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.private, server.full, server.files, server.blobs = None, False, {}, {}
        local = {"ENDPOINT": server.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (local | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
