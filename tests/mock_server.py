"""A stand-in for W&B's GraphQL server on 127.0.0.1, for the real client to talk to.

    with MockServer() as server:
        server.operations["GetSweep"] = lambda variables: {"project": ...}  # what goes under "data"
        server.files["/files/a.wwr"] = b"..."  # served at server.url + "/files/a.wwr"
        done = server.python("import wandb; wandb.Api().sweep('team/project/id')")
        done = server.cli("dashboard", "team/project")
        assert server.calls("GetSweep") == [{...}]

The client keeps its login and address for the life of a process, so it runs in a process of its own, whose
environment names this server alone. An operation may raise `Refusal`. Those that have no handler get a
GraphQL error and are listed in `unknown`.
"""

import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse


class Refusal(Exception):
    """Answer with this HTTP status and GraphQL error."""

    def __init__(self, status, message="refused"):
        super().__init__(message)
        self.status = status


class MockServer:
    def __init__(self):
        self.requests = []  # (operation, variables)
        self.unknown = []  # (operation, query)
        self.files = {}
        self.history = []  # the rows of an online run, as JSON
        self.views = {}  # by id
        viewer = {"id": "user-1", "entity": "team", "username": "user", "teams": {"edges": []}}
        self.operations = {
            "Viewer": lambda _: {"viewer": viewer},
            "GetViewer": lambda _: {"viewer": viewer},
            "GetDefaultEntity": lambda _: {"viewer": viewer},
            "ServerFeaturesQuery": lambda _: {"serverInfo": {"features": []}},
            "View": self._find_views,
            "UpsertView2": self._upsert_view,
        }
        self.closing = threading.Event()  # a handler that waits for this is a server that hangs
        self._home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.mock = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()
        self._home.cleanup()

    def calls(self, operation):
        """The variables of each call of `operation`."""
        return [variables for name, variables in self.requests if name == operation]

    def env(self, logged_in=True, **more):
        """The environment of a client of this server. It holds none of the user's own W&B settings or login."""
        home = self._home.name
        return {
            **{name: value for name, value in os.environ.items() if not name.startswith("WANDB_")},
            "HOME": home,
            "NETRC": f"{home}/netrc",
            "WANDB_CONFIG_DIR": home,
            "WANDB_CACHE_DIR": home,
            "WANDB_DATA_DIR": home,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": str(Path(__file__).parent.parent),
            "WANDB_BASE_URL": self.url,
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
            **({"WANDB_API_KEY": "0" * 40} if logged_in else {}),
            **more,
        }

    def python(self, code, *arguments, timeout=180, **env):
        """Run `code` as a client of this server. Keywords go to `env`."""
        command = [sys.executable, "-c", code, *map(str, arguments)]
        return subprocess.run(
            command, env=self.env(**env), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )

    def cli(self, *arguments, **env):
        """Run `wandb-watch` as a client of this server."""
        return self.python("from wandb_watch.cli import main; main(prog_name='wandb-watch')", *arguments, **env)

    def _find_views(self, variables):
        wanted = (variables["entityName"], variables["name"], variables["viewName"])
        found = [v for v in self.views.values() if (v["entityName"], v["projectName"], v["name"]) == wanted]
        return {"project": {"allViews": {"edges": [{"node": view} for view in found]}}}

    def _upsert_view(self, variables):
        """Without an id it always inserts, so a client that forgets to look first makes a duplicate."""
        key = variables.get("id") or f"view-{len(self.views)}"
        inserted = key not in self.views
        self.views[key] = {**variables, "id": key, "updatedAt": "2026-01-01T00:00:00"}
        return {"upsertView": {"view": self.views[key], "inserted": inserted}}

    def _answer(self, request):
        named = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])
        name, variables = named[1] if named else "", request.get("variables") or {}
        self.requests.append((name, variables))
        try:
            if name not in self.operations:
                self.unknown.append((name, request["query"]))
                raise Refusal(400, f"the mock has no operation {name}")
            return 200, {"data": self.operations[name](variables)}
        except Refusal as refusal:
            return refusal.status, {"errors": [{"message": str(refusal)}]}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        if self.path.endswith("file_stream"):
            self.server.mock.history += (
                json.loads(body).get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            )
        status, answer = self.server.mock._answer(json.loads(body)) if self.path == "/graphql" else (200, {})
        self._send(status, json.dumps(answer).encode())

    def do_PUT(self):
        self.server.mock.files[unquote(urlparse(self.path).path)] = self._body()
        self._send(200, b"")

    def do_GET(self):
        content = self.server.mock.files.get(unquote(urlparse(self.path).path))
        self._send(404 if content is None else 200, content or b"")

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _send(self, status, content):
        try:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        except ConnectionError:  # the client gave up waiting
            pass

    def log_message(self, *arguments):
        pass
