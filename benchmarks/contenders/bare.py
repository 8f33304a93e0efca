"""What the transport alone costs: an empty FastAPI route, and a bare ASGI route that streams bytes."""

import http.client
import json
import sys
from urllib.parse import urlsplit

import httpx
import numpy as np
from scipy.optimize import rosen_der

from benchmarks import inputs
from tapewire.wire.leases import reuse_chunk_memory

POINT = inputs.vector(10, "float64")
REQUEST = {"expr": "sum(100*(x[1:] - x[:-1]^2)^2 + (1 - x[:-1])^2)", "inputs": {"x": POINT.tolist()}, "wrt": ["x"]}
CHUNK = 1 << 20
# As in Tapewire. Without it, page faults would make the bare transfers up to three times slower.
reuse_chunk_memory()


def poster(url, path):
    connection, body = http.client.HTTPConnection(urlsplit(url).netloc), json.dumps(REQUEST).encode()

    def post():
        connection.request("POST", path, body, {"Content-Type": "application/json"})
        return connection.getresponse().read()

    return post


def sender(url):
    """Sends JSON on one connection, and gives the reply."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)

    def send(method, path, body):
        connection.request(method, path, json.dumps(body).encode())
        return json.loads(connection.getresponse().read())

    return send


def grad_request(url):
    """The route computes nothing, so the answer to compare is SciPy's."""
    post, expected = poster(url, "/empty"), rosen_der(POINT)
    return lambda: json.loads(post()) or expected


def upload(url):
    client, array = httpx.AsyncClient(base_url=url, trust_env=False), inputs.vector(inputs.BULK_BYTES // 4, "float32")
    data = array.view(np.uint8).data

    async def chunks():
        for start in range(0, len(data), CHUNK):
            yield data[start : start + CHUNK]

    async def step():
        reply = await client.put("/bulk", content=chunks(), headers={"Content-Length": str(len(data))})
        return np.frombuffer(reply.content, np.float32)

    return step


def download(url):
    """Straight from the socket into the array, which is several times faster than httpx reads."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    array = np.empty(inputs.BULK_BYTES // 4, np.float32)

    def step():
        connection.request("GET", "/bulk")
        assert connection.getresponse().readinto(array.view(np.uint8).data) == array.nbytes
        return array[-1000:].copy()

    return step


def serve(port):
    import uvicorn
    from fastapi import FastAPI

    stored = inputs.vector(inputs.BULK_BYTES // 4, "float32").view(np.uint8).data
    received = np.empty(inputs.BULK_BYTES, np.uint8).data
    api = FastAPI()

    @api.post("/empty")
    async def empty():
        return None

    async def application(scope, receive, send):
        if scope.get("path") != "/bulk":
            return await api(scope, receive, send)
        reply = stored
        if scope["method"] == "PUT":
            data, filled = received, 0
            while filled < len(data):
                chunk = (await receive())["body"]
                data[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
            reply = data[-4000:]
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(reply))]})
        for start in range(0, len(reply), CHUNK):
            await send({"type": "http.response.body", "body": bytes(reply[start : start + CHUNK]), "more_body": True})
        return await send({"type": "http.response.body"})

    uvicorn.run(application, host="127.0.0.1", port=port, log_level="warning", timeout_keep_alive=600)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
