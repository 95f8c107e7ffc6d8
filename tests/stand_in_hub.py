"""A minimal Hub server on loopback, for the real `huggingface_hub` client."""

import base64
import hashlib
import json
import re
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

TOKEN = "hf_standInSecret"
READ_ONLY_TOKEN = "hf_standInReader"
ROUTE_PATTERN = re.compile(r"(?:/api/models)?/([\w.-]+/[\w.-]+)(?:/(\w+)/([^/]+)/?(.*))?")


class Repository:
    def __init__(self, private):
        self.private, self.commits, self.branches = private, {}, {}
        self.create_commit("main", {})

    def create_commit(self, branch, files):
        sha = hashlib.sha1(repr((len(self.commits), sorted(files.items()))).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def files(self, revision="main"):
        return self.commits[self.branches.get(revision, revision)]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories, self.request_paths = {}, []
        self.error_statuses = {}  # maps a substring of the request path to the status code of the response
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def publish(self, repo_id, directory, private=False):
        repository = self.repositories.setdefault(repo_id, Repository(private))
        paths = [path for path in directory.rglob("*") if path.is_file()]
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        return repository.create_commit("main", files)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_request(self):
        path, body = unquote(urlparse(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_paths.append(path)
        for substring, status in self.server.error_statuses.items():
            if substring in path:
                return self.send_body({}, status)
        if path == "/api/validate-yaml":
            return self.send_body({})
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        match = ROUTE_PATTERN.fullmatch(path)
        repo_id, action, revision, filename = match.groups() if match else (None,) * 4
        repository = self.server.repositories.get(repo_id)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if repository is None or (repository.private and token != TOKEN):
            return self.send_body({}, 404, X_Error_Code="RepoNotFound")
        creates_pull_request = "create_pr" in parse_qs(urlparse(self.path).query)
        if action in ("branch", "commit") and token == READ_ONLY_TOKEN and not creates_pull_request:
            return self.send_body({}, 403)
        if action == "branch":
            repository.branches.setdefault(revision, repository.branches["main"])
        sha = repository.branches.get(revision or "main", revision)
        if sha not in repository.commits:
            return self.send_body({}, 404, X_Error_Code="RevisionNotFound")
        files = repository.commits[sha]
        if action == "preupload":
            return self.send_body({"files": get_upload_modes(json.loads(body))})
        if action == "commit":
            sha = repository.create_commit("refs/pr/1" if creates_pull_request else revision, apply_commit(files, body))
            repo_url = f"{self.server.url}/{repo_id}"
            urls = {"commitUrl": f"{repo_url}/commit/{sha}", "pullRequestUrl": f"{repo_url}/discussions/1"}
            return self.send_body({"commitOid": sha, **urls})
        if action in ("resolve", "tree") and filename and filename not in files:
            return self.send_body({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if action == "resolve":
            etag = f'"{hashlib.sha1(files[filename]).hexdigest()}"'
            return self.send_body(files[filename], ETag=etag, X_Repo_Commit=sha)
        if action == "tree":
            return self.send_body(
                [{"type": "file", "path": name, "size": len(files[name]), "oid": sha} for name in files]
            )
        siblings = [{"rfilename": name} for name in files]
        return self.send_body({"id": repo_id, "sha": sha, "tags": [], "siblings": siblings})

    def create_repository(self, request):
        repo_id = f"{request.get('organization') or 'me'}/{request['name']}"
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repositories.setdefault(repo_id, Repository(private))
        self.send_body({"url": f"{self.server.url}/{repo_id}"})

    do_GET = do_HEAD = do_POST = handle_request


def get_upload_modes(request):
    """The Hub skips the files that the commit's .gitignore lists."""
    patterns = [f"{line}*" for line in request.get("gitIgnore", "").split()]
    return [
        {"path": path, "uploadMode": "regular", "shouldIgnore": any(fnmatch(path, pattern) for pattern in patterns)}
        for path in (file["path"] for file in request["files"])
    ]


def apply_commit(files, request_body):
    files = dict(files)
    for operation in map(json.loads, request_body.splitlines()):
        if operation["key"] == "file":
            files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
        elif operation["key"] == "deletedFile":
            del files[operation["value"]["path"]]
    return files
