"""Completions for tests that do something else while one is under way."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException

from tests.running import metrics, wait_for


def complete(api, **body):
    response = api.http.post("/v1/completions", json={"max_tokens": 1, "temperature": 0} | body)
    assert response.status_code == 200, response.text
    return response.json()


def unfinished_replies(api):
    values = metrics(api)
    return values["vllm:num_requests_running"] + values["vllm:num_requests_waiting"]


class Stream:
    """What has arrived so far."""

    def __init__(self):
        self.choices = []  # one for each token
        self.error = None
        self.ended = False

    def read(self, connection):
        with suppress(OSError, HTTPException, ValueError):  # it may be cut off in the middle of a line
            for line in connection.getresponse():
                if b"{" in line:
                    event = json.loads(line.removeprefix(b"data: "))
                    self.error = event.get("error", self.error)
                    self.choices += [choice for choice in event.get("choices", []) if choice["token_ids"]]
        self.ended = True

    def goes_on(self):
        """Waits for more tokens, and returns whether they came."""
        enough = len(self.choices) + 20
        wait_for(lambda: self.ended or len(self.choices) >= enough)
        return not self.ended


@contextmanager
def streaming(api, **body):
    """A completion that a thread reads. Its client hangs up at the end of the block."""
    body = {"stream": True, "return_token_ids": True, "temperature": 0} | body
    connection = HTTPConnection(api.http.base_url.host, api.http.base_url.port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    stream = Stream()
    reader = threading.Thread(target=stream.read, args=[connection])
    with connection.sock.dup() as line:
        reader.start()
        try:
            yield stream
        finally:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            reader.join()
            connection.close()
