"""A fake of the Cloud TPU API, on loopback.

It takes its methods, parameters and messages from Google's discovery document, and checks both the
requests and its own replies against them. Its errors and delays follow Google's documentation and
other tools' reports; none was seen on Google Cloud itself.
"""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from urllib.parse import parse_qsl, urlsplit

_DOCUMENT = json.loads(
    (resources.files("googleapiclient") / "discovery_cache/documents/tpu.v2.json").read_text()
)
_METHODS = [
    method
    for collection in _DOCUMENT["resources"]["projects"]["resources"]["locations"][
        "resources"
    ].values()
    for method in collection["methods"].values()
]
_TYPES = {"string": str, "boolean": bool, "integer": int, "number": float, "any": object}
_PAGE = 2

STOCK_OUT = {"code": 8, "message": 'There is no more capacity in the zone "us-west4-a"'}


def check(value, schema, where, is_request=False):
    """Raise `ValueError` unless the value is one that the document allows."""
    schema = _DOCUMENT["schemas"].get(schema.get("$ref"), {}) | schema
    kind = schema["type"]
    if not isinstance(value, {"object": dict, "array": list, **_TYPES}[kind]):
        raise ValueError(f"{where} must be of type {kind}")
    if is_request and schema.get("readOnly"):
        raise ValueError(f"{where} is output only")
    if value not in schema.get("enum", [value]):
        raise ValueError(f"{where} cannot be {value}")
    for item in value if kind == "array" else ():
        check(item, schema["items"], f"{where}[]", is_request)
    for key, item in value.items() if kind == "object" else ():
        field = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
        if field is None:
            raise ValueError(f"{where} has no field {key}")
        check(item, field, f"{where}.{key}", is_request)


class Refusal(Exception):
    """An HTTP status, and its message."""


class FakeTpuApi:
    """Nothing moves by itself: `advance` takes each resource one state further."""

    def __init__(self):
        #: By full name.
        self.resources, self.operations = {}, {}
        self.requests, self.violations = [], []
        #: The refusals of the next calls; by zone, the error that ends each creation there.
        self.refusals, self.errors = [], {}
        self.unreachable = []
        self._lock, self._making, self._request_ids = threading.Lock(), {}, {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _handler(self))
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        assert not self.violations

    def named(self, collection):
        found = ((name.split("/"), one) for name, one in self.resources.items())
        return {parts[-1]: one for parts, one in found if parts[-2] == collection}

    def preempt(self, pod):
        self.named("nodes")[pod]["state"] = "PREEMPTED"

    def advance(self):
        with self._lock:
            for name, one in list(self.resources.items()):
                (self._advance_node if "/nodes/" in name else self._advance_queued)(name, one)

    def _advance_node(self, name, node):
        operation, error = self._making.pop(name, None), self.errors.get(name.split("/")[3])
        if operation:
            operation |= {"done": True} | ({"error": error} if error else {})
        if node["state"] == "DELETING" or (operation and error):
            self.resources.pop(name, None)
        elif node["state"] == "CREATING":
            node["state"] = "READY"

    def _advance_queued(self, name, queued):
        (spec,), state = queued["tpu"]["nodeSpec"], queued["state"]["state"]
        node = f"{spec['parent']}/nodes/{spec['nodeId']}"
        if state == "DELETING":
            del self.resources[name]
        elif state == "WAITING_FOR_RESOURCES" and (error := self.errors.get(name.split("/")[3])):
            queued["state"] = {"state": "FAILED", "failedData": {"error": error}}
        elif state == "WAITING_FOR_RESOURCES":
            queued["state"] = {"state": "PROVISIONING"}
            self.resources[node] = spec["node"] | {"name": node, "state": "CREATING"}
        elif state == "PROVISIONING":
            queued["state"] = {"state": "ACTIVE"}
        elif state == "ACTIVE" and self.resources.get(node, {}).get("state") != "READY":
            queued["state"] = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}
            self.resources.pop(node, None)

    def answer(self, verb, path, query, body):
        with self._lock:
            self.requests.append((verb, path, query, body))
            try:
                method = self._method(verb, path, query, body)
                if self.refusals:
                    raise self.refusals.pop(0)
                act = getattr(self, "_" + method["id"].rpartition(".")[2])
                reply = act(path.removeprefix("v2/"), query, body)
                check(reply, method["response"], "the reply")
                return 200, json.dumps(reply)
            except ValueError as error:
                self.violations.append(f"{verb} {path}: {error}")
                status, message = 400, str(error)
            except Refusal as refusal:
                status, message = refusal.args
            return status, json.dumps({"error": {"code": status, "message": message}})

    @staticmethod
    def _method(verb, path, query, body):
        for method in _METHODS:
            pattern = re.sub(r"\{\w+\}", "[^/:]+", method["flatPath"])
            if method["httpMethod"] == verb and re.fullmatch(pattern, path):
                known = {k for k, one in method["parameters"].items() if one["location"] == "query"}
                if query.keys() - known:
                    raise ValueError(f"unknown parameters {query.keys() - known}")
                if body is not None or "request" in method:
                    check(body, method.get("request", {"type": "string"}), "the body", True)
                return method
        raise ValueError("no such method")

    def _create(self, collection, query, body):
        is_queued = collection.endswith("queuedResources")
        if request_id := query.get("requestId"):
            uuid.UUID(request_id)
        if request_id in self._request_ids:
            return self._request_ids[request_id]
        own = query["queuedResourceId" if is_queued else "nodeId"]
        node = body["tpu"]["nodeSpec"][0]["node"] if is_queued else body
        if not re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", own):
            raise ValueError(f"{own} is not a legal id")
        if (
            "runtimeVersion" not in node
            or len({"acceleratorType", "acceleratorConfig"} & {*node}) != 1
        ):
            raise ValueError("a node needs a runtime version and one accelerator")
        if (name := f"{collection}/{own}") in self.resources:
            raise Refusal(409, f"Resource '{name}' already exists")
        state = {"state": "WAITING_FOR_RESOURCES"} if is_queued else "CREATING"
        self.resources[name] = body | {"name": name, "state": state}
        operation = self._operation(name, done=is_queued)
        if request_id:
            self._request_ids[request_id] = operation
        if not is_queued:
            self._making[name] = operation
        return operation

    def _delete(self, name, query, _):
        found = self._get(name, query, None)
        if "/nodes/" in name:
            found["state"] = "DELETING"
        else:
            node = self.resources.get(name.replace("/queuedResources/", "/nodes/"))
            if found["state"]["state"] == "PROVISIONING" or (node and query.get("force") != "true"):
                raise Refusal(400, "DeleteQueuedResource is not supported in this state")
            found["state"] = {"state": "DELETING"}
            if node:
                node["state"] = "DELETING"
        return self._operation(name, done=False)

    def _get(self, name, *_):
        if found := self.resources.get(name) or self.operations.get(name):
            return found
        raise Refusal(404, f"Resource '{name}' was not found")

    def _list(self, collection, query, _):
        found = [one for name, one in self.resources.items() if name.startswith(f"{collection}/")]
        at = int(query.get("pageToken", 0))
        page = {collection.rpartition("/")[2]: found[at : at + _PAGE]} if found[at:] else {}
        page |= {"nextPageToken": str(at + _PAGE)} if found[at + _PAGE :] else {}
        return page | ({"unreachable": self.unreachable} if self.unreachable else {})

    def _operation(self, of, done):
        name = f"{of.rsplit('/', 2)[0]}/operations/operation-{len(self.operations)}"
        return self.operations.setdefault(name, {"name": name, "done": done})


def _handler(api):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url, data = (
                urlsplit(self.path),
                self.rfile.read(int(self.headers["Content-Length"] or 0)),
            )
            query, body = dict(parse_qsl(url.query)), json.loads(data) if data else None
            status, text = api.answer(self.command, url.path[1:], query, body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json; charset=UTF-8")
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST = do_DELETE = answer

        def log_message(self, *_):
            pass

    return Handler
