"""Someone else's OpenAI-compatible server, on loopback, whose stream a test scripts."""

import asyncio
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def token(text="x", finish_reason=None):
    return event(choices=[{"text": text, "finish_reason": finish_reason}])


def usage(prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event(choices=[], usage=counts)


SOON = {"retry-after-ms": "1"}
DONE = b"data: [DONE]\n\n"


async def three_tokens(body):
    for piece in [token("a"), token("b"), token("c", "length"), usage(5, 3), DONE]:
        yield piece


@dataclass
class FakeOpenAI:
    url: str = ""
    bodies: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    refuse: object = lambda body: None  # or a status and an error


@contextmanager
def fake_openai(script=three_tokens):
    """`script(body)` is an async generator of the response's bytes."""
    fake = FakeOpenAI()

    async def models(request):
        return web.json_response({"data": [{"id": "other"}]})

    async def complete(request):
        fake.bodies.append(body := await request.json())
        fake.headers.append(request.headers)
        if refusal := fake.refuse(body):
            status, error = refusal
            return web.json_response({"error": error}, status=status, headers=SOON)
        response = web.StreamResponse()
        await response.prepare(request)
        async for piece in script(body):
            await response.write(piece)
        return response

    async def start():
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/{_:.*}completions", complete)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(start())
    fake.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield fake
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
