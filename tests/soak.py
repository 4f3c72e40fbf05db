"""Overload a real server with rough traffic, and check that it stays right and leaks nothing.

    python -m tests.soak [--seconds 600]

The server runs a tiny checkpoint on loopback. Exits non-zero if any check fails.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import aiohttp
import numpy as np
import psutil
import typer

from steerline_directions.vector import Vector
from tests.support.checkpoints import DEPTH, WIDTH, tiny_checkpoint
from tests.support.servers import metric, serve

SLOTS = 16
FLAGS = ["--max-num-seqs", SLOTS, "--max-num-queued-reqs", 3 * SLOTS]
FLAGS += ["--max-model-len", 512, "--num-gpu-blocks-override", 20]  # so that it preempts
FLAGS += ["--max-num-batched-tokens", 200]  # and cuts prefills into chunks
OUTCOMES = 11  # the keys of Soak.counts
GROWTH_MIB = 16  # the most that memory may grow once it is warm
DRIFT = 1e-3  # the most that batch shape moves a float32 log-probability

# Longer than a KV block, and shared by most requests, so that a wrong cache hit would show.
PROMPT = list(range(1000, 1140))
CHECKED = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
SAMPLING = {"seed": 1, "temperature": 2, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "min_tokens": 1}
SAMPLING |= {"repetition_penalty": 1.2, "logit_bias": {"500": 2}, "stop": ["zz"]}
NAMES = [f"churn-{n}" for n in range(4)]
BAD = [
    ("POST", "/v1/completions", b'{"prompt": '),
    ("POST", "/v1/completions", {"prompt": "Hi", "steering": {"vector_id": "none", "alpha": 1}}),
    ("POST", "/v1/completions", CHECKED | {"steering": {"vector_id": "canary", "alpha": 3e38}}),
    ("POST", "/v1/completions", CHECKED | {"steering": {"vector_id": "canary", "alpha": np.nan}}),
    ("POST", "/v1/completions", {"prompt": PROMPT * 10}),
    ("POST", "/v1/completions", {"prompt": [10**9]}),
    ("POST", "/v1/chat/completions", {"messages": "Hi"}),
    ("POST", "/v1/batch", {"requests": [{"prompt": "Hi"}], "sweep": []}),
    ("POST", "/v1/activations", {"input": "Hi there", "layers": [DEPTH]}),
    ("PUT", "/v1/vectors/canary?replace=true", {"layers": {"3": [1.0]}}),
    ("PUT", "/v1/vectors/canary", {"layers": {"3": [1.0] * WIDTH}}),
]


class Soak:
    """Each public coroutine but `prepare` is one round of one kind of traffic."""

    def __init__(self, http):
        self.http, self.random, self.counts, self.faults = http, random.Random(0), Counter(), []
        rows = np.random.default_rng(0).normal(size=(8, WIDTH))
        self.versions = [Vector({n % DEPTH: row}) for n, row in enumerate(rows)]
        self.answers = {}  # the sha256 of a vector, or None: the idle server's reply
        self.drift = 0.0

    async def prepare(self):
        self.answers[None] = await self._answer([])
        for vector in self.versions:  # the last stays as the canary's
            await self._put("canary", vector)
            self.answers[vector.sha256] = await self._answer([_add("canary")])
        if len({tuple(tokens) for _, tokens, _ in self.answers.values()}) < len(self.answers):
            self.faults.append("Two vectors give one answer, so a mix-up would not show.")
        for name in NAMES:
            await self._put(name, self.versions[0])

    async def canary(self):
        for steering, sha256 in ([], None), ([_add("canary")], self.versions[-1].sha256):
            if answer := await self._answer(steering):
                self._compare("canary", answer, self.answers[sha256])

    async def steered(self):
        """However the vector changes meanwhile, the reply is that of the one in its receipt."""
        if answer := await self._answer([_add(self.random.choice(NAMES))], 404):
            self._compare("reply under a changing vector", answer, self.answers[answer[0]])

    async def generate(self):
        prompt = PROMPT[: self.random.randint(1, len(PROMPT))]
        body = {"prompt": prompt, "steering": self._steering(), "n": self.random.randint(1, 2)}
        await self._work("/v1/completions", body | self._sampling())

    async def chat(self):
        messages = [{"role": "user", "content": f"Count to {self.random.getrandbits(64)}."}]
        body = {"messages": messages, "steering": self._steering(), "stream": True}
        await self._work("/v1/chat/completions", body | self._sampling())

    async def sweep(self):
        prompt = self.random.choices(PROMPT, k=60)
        requests = [{"prompt": prompt}, {"prompt": prompt, "choices": [" Yes", " No, it is not"]}]
        body = {"requests": requests, "sweep": [self._steering() for _ in range(3)]}
        await self._work("/v1/batch", body | self._sampling() | {"stream": self._coin()})

    async def capture(self):
        texts = [f"Story {self.random.getrandbits(64)} ends here."] * 2
        pooling = self.random.choice(["mean", "last", "none"])
        body = {"input": texts, "pooling": pooling, "steering": self._steering()}
        await self._work("/v1/activations", body)

    async def misbehave(self):
        await self._send(*self.random.choice(BAD), expected=(400, 404, 409))
        self.counts["bad request"] += 1
        await asyncio.sleep(0.1)

    async def churn(self):
        name = self.random.choice(NAMES)
        if self.random.random() < 0.3:
            await self._send("DELETE", f"/v1/vectors/{name}")
            self.counts["vector deleted"] += 1
        await asyncio.sleep(0.1)
        await self._put(name, self.random.choice(self.versions))
        self.counts["vector replaced"] += 1

    def _coin(self):
        return self.random.random() < 0.5

    def _sampling(self):
        options = dict(self.random.sample(list(SAMPLING.items()), self.random.randint(0, 3)))
        return {"max_tokens": self.random.randint(1, 32), "ignore_eos": True, **options}

    def _steering(self):
        uniform, choice = self.random.uniform, self.random.choice
        ops = [{"alpha": uniform(-3, 3)}, {"op": "ablate"}, {"op": "clamp", "min": uniform(0, 9)}]
        return [
            {"vector_id": choice(NAMES), "positions": choice(["all", "prompt", "generation"]), **op}
            for op in self.random.sample(ops, self.random.randint(0, 3))
        ]

    async def _work(self, path, body):
        """One caller in three hangs up at a random moment."""
        patience = self.random.uniform(0, 1) if self.random.random() < 1 / 3 else None
        try:
            async with asyncio.timeout(patience) as deadline:
                if reply := await self._send("POST", path, body, expected=(200, 404)):
                    self.counts[path] += 1
                    if b'"error":' in reply:
                        self.faults.append(f"{path} holds an error: {reply[-300:]}")
        except TimeoutError:
            if not deadline.expired():
                raise
            self.counts["hung up"] += 1

    async def _put(self, name, vector):
        path = f"/v1/vectors/{name}?replace=true"
        await self._send("PUT", path, vector.to_bytes(), kind="application/octet-stream")

    async def _answer(self, steering, *also_expected):
        body, expected = CHECKED | {"steering": steering}, (200, *also_expected)
        if not (reply := await self._send("POST", "/v1/completions", body, expected)):
            return None
        reply = json.loads(reply)
        logprobs = reply["choices"][0]["logprobs"]
        sha256 = reply["steering"][0]["sha256"] if steering else None
        return sha256, logprobs["tokens"], np.array(logprobs["token_logprobs"])

    def _compare(self, kind, answer, reference):
        self.counts[kind] += 1
        drift = np.abs(answer[2] - reference[2]).max()
        self.drift = max(self.drift, drift)
        if answer[:2] != reference[:2] or not drift <= DRIFT:
            self.faults.append(f"A {kind} changed from {reference} to {answer}.")

    async def _send(self, method, path, body=b"", expected=(200,), kind="application/json"):
        """The body of a 200. A busy server is asked again, sooner than it would like."""
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"content-type": kind}
        while True:
            async with self.http.request(method, path, data=data, headers=headers) as response:
                reply = await response.read()
            if response.status not in (429, 503) or "retry-after" not in response.headers:
                break
            self.counts["told to retry"] += 1
            await asyncio.sleep(0.25)
        if response.status not in expected:
            self.faults.append(f"{method} {path} gave {response.status}: {reply[:300]}")
        return reply if response.status == 200 else None


def _add(name):
    return {"vector_id": name, "alpha": 1}


def _resident_mib(server):
    """The API process's, and the engine's."""
    api = psutil.Process(server.process.pid)
    engine = sum(child.memory_info().rss for child in api.children(recursive=True))
    return api.memory_info().rss / 2**20, engine / 2**20


def _in_engine(server):
    return sum(metric(server, f"vllm:num_requests_{state}") for state in ("running", "waiting"))


async def _run(server, seconds):
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(120)) as http:
        soak, memory, load = Soak(http), [], []
        await soak.prepare()
        end = time.monotonic() + seconds

        async def watch():
            memory.append(_resident_mib(server))
            load.append(await asyncio.to_thread(_in_engine, server))
            await asyncio.sleep(1)

        async def repeat(one_round):
            while time.monotonic() < end:
                await one_round()

        interactive = [soak.steered, soak.generate, soak.chat] * 9
        steady = [soak.sweep] * 3 + [soak.capture, soak.canary, soak.misbehave, soak.churn, watch]
        await asyncio.gather(*map(repeat, interactive + steady))

        # A worker hears that a request has ended with its next step, so give it one.
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                while await asyncio.to_thread(_in_engine, server):
                    await asyncio.sleep(0.25)
        await soak.canary()
        await asyncio.sleep(1)
        async with http.get("/v1/slots") as response:
            return soak, memory, load, await response.json()


def main(seconds: float = 600):
    folder = Path(tempfile.mkdtemp(prefix="steerline-soak-"))
    print(f"The server's log: {folder / 'server.log'}", flush=True)
    with serve(tiny_checkpoint("qwen2"), folder, *map(str, FLAGS)) as server:
        soak, memory, load, slots = asyncio.run(_run(server, seconds))
        left, preempted = _in_engine(server), metric(server, "vllm:num_preemptions")
    tracebacks = server.log.read_text().count("Traceback")

    fifths = np.array([np.median(part, axis=0) for part in np.array_split(memory, 5)])
    growth = fifths[-1].sum() - fifths[1].sum()
    print("MiB in each fifth of the run: API {}, engine {}".format(*fifths.T.round()))
    print(*(f"{count:>8} {name}" for name, count in soak.counts.most_common()), sep="\n")
    print(f"{preempted:>8.0f} preemptions", *soak.faults[:10], sep="\n")
    checks = {
        f"{len(soak.counts)} of {OUTCOMES} kinds of outcome seen": len(soak.counts) == OUTCOMES,
        f"{fmean(load):.1f} requests in the engine on average, for {SLOTS} slots": (
            fmean(load) >= 2 * SLOTS
        ),
        f"{len(soak.faults)} wrong answers; log-probabilities within {soak.drift:.1e}": (
            not soak.faults
        ),
        f"memory {growth:+.1f} MiB from the second fifth to the last": growth <= GROWTH_MIB,
        f"afterwards {left:.0f} requests in the engine, and {slots}": (
            left == slots["slots_in_use"] == slots["requests"] == 0
        ),
        f"{tracebacks} tracebacks in the log": not tracebacks,
    }
    for text, passed in checks.items():
        print("ok    " if passed else "FAILED", text)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    typer.run(main)
