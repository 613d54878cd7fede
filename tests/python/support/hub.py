"""A Hugging Face hub on loopback, for the real client."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub

NAME = "someone/model"
_COMMIT = "0123abcd" * 5


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, self.path.partition("?")[0]
        file = re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.*)", path)
        if NAME not in path:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif not file:
            names = [str(each.relative_to(hub.folder)) for each in hub.folder.rglob("*") if each.is_file()]
            listing = {"id": NAME, "sha": _COMMIT, "siblings": [{"rfilename": name} for name in names]}
            tree = [
                {"type": "file", "path": name, "oid": name, "size": (hub.folder / name).stat().st_size}
                for name in names
            ]
            self.answer(200, {}, json.dumps(tree if "/tree/" in path else listing).encode())
        elif file[1] not in (hub.revision, _COMMIT):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif not (hub.folder / file[2]).is_file():
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        elif file[2] != hub.drops:
            content = (hub.folder / file[2]).read_bytes()
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
                content = content[int(part[1]) : int(part[2]) + 1]
            elif self.command == "GET":
                hub.downloaded.add(file[2])
            self.answer(206 if part else 200, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    do_GET = do_HEAD

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"X-Repo-Commit": _COMMIT, "Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, cache, monkeypatch):
    """Serves a folder as NAME. Set `token` to gate it, `revision`, or `drops` to hang up at the request for a file."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.downloaded, hub.token, hub.revision, hub.drops = folder, set(), None, "main", None
        endpoint, constants = f"http://127.0.0.1:{hub.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()
