"""A loopback stand-in for Anthropic's Messages API, built from the SDK's own types.

    with FakeAnthropic(lambda request: {"stance": "warm"}) as fake:
        fake.faults += [Failure(529), Stop("refusal")]  # the next two requests get these
        Claude(api_key=fake.key, base_url=fake.url)     # or put fake.env in the environment

`respond` gets the request's JSON and returns text, a dict (sent as JSON text), or a fault.
"""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anthropic.types import Message
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming

FIELDS = MessageCreateParamsNonStreaming.__annotations__.keys()
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


@dataclass(frozen=True)
class Failure:
    """An HTTP error. Status 0 hangs up without an answer."""

    status: int
    code: str | None = None
    message: str = "Injected fault"
    retry_after: float = 0.001


@dataclass(frozen=True)
class Stop:
    """A reply that ends for `reason`."""

    reason: str
    text: str = ""


SPEND_LIMIT = Failure(429, "enforced_spend_limit_reached")
HANG_UP = Failure(0)


class FakeAnthropic(ThreadingHTTPServer):
    key = "test-key"
    request_queue_size = 1024

    def __init__(self, respond=lambda request: "Hello.", *, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.delay = delay  # seconds a request
        self.faults = []
        self.requests = []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": self.key}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, request, authorization):
        with self.lock:
            self.requests.append(request)
            fault = self.faults.pop(0) if self.faults else None
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        time.sleep(self.delay)
        with self.lock:
            self.in_flight -= 1
        if authorization != f"Bearer {self.key}":
            return Failure(401, message="Invalid API key")
        if problem := _invalid(request):
            return Failure(400, message=problem)
        return fault or self.respond(request)


def _invalid(request):
    if unknown := request.keys() - FIELDS:
        return f"{min(unknown)}: Extra inputs are not permitted"
    if missing := {"model", "max_tokens", "messages"} - request.keys():
        return f"{min(missing)}: Field required"
    roles = [message["role"] for message in request["messages"]]
    if set(roles) - {"user", "assistant"} or roles[-1:] != ["user"]:
        return "messages: roles are user and assistant, and the last is the user's"
    output = request.get("output_config", {}).get("format")
    if output and output["schema"].get("additionalProperties") is not False:
        return "output_config.format.schema: additionalProperties must be false"
    return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = Failure(404)
        if self.path == "/v1/messages":
            answer = self.server.answer(request, self.headers["Authorization"])
        if answer == HANG_UP:
            self.close_connection = True
        elif isinstance(answer, Failure):
            error = {"type": ERROR_TYPES.get(answer.status, "api_error"), "message": answer.message}
            if answer.code:
                error["details"] = {"error_code": answer.code}
            self.send_response(answer.status)
            self.send_header("retry-after", str(answer.retry_after))
            self._finish(json.dumps({"type": "error", "error": error}))
        else:
            self.send_response(200)
            self._finish(_message(request, answer).model_dump_json())

    def _finish(self, body):
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def _message(request, answer):
    if not isinstance(answer, Stop):
        answer = Stop("end_turn", answer if isinstance(answer, str) else json.dumps(answer))
    thinking = {"type": "thinking", "thinking": "Let me see.", "signature": "signed"}
    return Message(
        id="msg_fake",
        type="message",
        role="assistant",
        model=request["model"],
        content=[thinking] + [{"type": "text", "text": answer.text}] * bool(answer.text),
        stop_reason=answer.reason,
        usage={"input_tokens": len(str(request)) // 4, "output_tokens": len(answer.text) // 4 + 4},
    )
