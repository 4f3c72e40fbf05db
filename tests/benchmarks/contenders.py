"""Steerline and its peers, each doing the same job in the best way that it has."""

import asyncio
import json
import os
import sys
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import aiohttp
import numpy as np
import torch
import transformers

from steerline import AsyncClient
from steerline.launch import local_server
from steerline_eval.load.metrics import summarise
from steerline_eval.load.stream import Request, Target
from steerline_eval.load.traffic import send
from steerline_server.engine.vllm.host import CPU_MEMORY
from tests.support.stacks import built, on_gpu, pip, stock_vllm_env

FLAGS = "--dtype bfloat16 --max-model-len 4096 --max-num-seqs 256 --max-num-batched-tokens 8192"
VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
ENV = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_NO_USAGE_STATS": "1",
    # Our defaults on a small CPU, which help the peers as much.
    **({} if on_gpu() else CPU_MEMORY | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}),
}
CHOICES = [" Yes", " No"]


@dataclass(frozen=True)
class Sweep:
    """Each prompt (token IDs or messages) under every alpha or, if `paired`, under its own."""

    prompts: list
    alphas: list
    new_tokens: int  # 0 scores CHOICES instead
    layer: int
    vector: np.ndarray
    positions: str = "all"
    paired: bool = False
    one_by_one: bool = False  # each cell is an ordinary request, and all are sent at once

    def by_alpha(self):
        for alpha in dict.fromkeys(self.alphas):
            own = [p for p, a in zip(self.prompts, self.alphas, strict=False) if a == alpha]
            yield alpha, own if self.paired else self.prompts


def _prompt(prompt):
    return {"messages" if isinstance(prompt[0], dict) else "prompt": prompt}


def _generation(tokens):
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}


class Server:
    """A contender behind HTTP. A fresh salt in each run keeps earlier runs out of the cache."""

    def __init__(self, url, model):
        self.url, self.model = url, model
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    async def serve(self, prompts, new_tokens, steerings):
        """Each request streams, all at once. `steerings` has each one's extra fields."""
        run = uuid.uuid4().hex
        requests = [
            Request({"prompt": p, "cache_salt": f"{run}{i}", **_generation(new_tokens), **fields})
            for i, (p, fields) in enumerate(zip(prompts, steerings, strict=True))
        ]
        summary = summarise(await send(Target(self.url, self.model), requests))
        assert summary["total_output_tokens"] == len(prompts) * new_tokens, summary["errors"]
        return summary

    async def sweep(self, job):
        """By OpenAI's routes."""
        run, bodies = uuid.uuid4().hex, []
        common = _generation(job.new_tokens or 1)
        if not job.new_tokens:
            ids = [self.tokenizer.encode(c, add_special_tokens=False)[0] for c in CHOICES]
            common |= {"logprobs": len(ids), "logprob_token_ids": ids}
        for alpha, prompts in job.by_alpha():
            fields = common | await self.steering("swept", job.layer, job.vector, alpha)
            keyed = job.positions == "generation" or "steering" in fields
            fields["cache_salt"] = run if keyed else f"{run}{alpha}"
            together = "prompt" in _prompt(prompts[0]) and "vllm_xargs" not in fields
            together &= not job.one_by_one
            bodies += [fields | _prompt(p) for p in ([prompts] if together else prompts)]
        replies = await self.post(bodies)
        cells = sum(len(prompts) for _, prompts in job.by_alpha())
        assert sum(r["usage"]["completion_tokens"] for r in replies) == cells * common["max_tokens"]

    async def post(self, bodies):
        async def one(body):
            path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            async with http.post(self.url + path, json={"model": self.model, **body}) as response:
                assert response.ok, await response.text()
                return await response.json()

        options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(**options) as http:
            return await asyncio.gather(*map(one, bodies))


class Steerline(Server):
    @classmethod
    @contextmanager
    def start(cls, model, folder, flags):
        arguments = [model, *FLAGS.split(), *flags, "--vector-dir", str(folder / "vectors")]
        with local_server(arguments, folder / "steerline.log", env=ENV) as server:
            yield cls(server.url, model)

    async def steering(self, name, layer, vector, alpha):
        if (held := vars(self).setdefault("held", {})).get(name) is not vector:
            async with AsyncClient(self.url) as client:
                await client.push_vector(name, {layer: vector}, replace=True)
            held[name] = vector
        return {"steering": [{"vector_id": name, "alpha": alpha}]}

    async def sweep(self, job):
        if job.one_by_one:
            await super().sweep(job)
            return
        sweep = [
            [{"vector_id": "swept", "alpha": a, "positions": job.positions}] for a in job.alphas
        ]
        requests = [
            _prompt(p) | ({} if job.new_tokens else {"choices": CHOICES}) for p in job.prompts
        ]
        if job.paired:
            requests, sweep = (
                [r | {"steering": s} for r, s in zip(requests, sweep, strict=True)],
                None,
            )
        await self.steering("swept", job.layer, job.vector, 0)
        async with AsyncClient(self.url) as client:
            sampling = _generation(job.new_tokens or 1)
            self.results = await client.batch(
                requests, sweep, cache_salt=uuid.uuid4().hex, **sampling
            )
        assert all(
            not r.error and r.usage.completion_tokens == job.new_tokens for r in self.results
        )

    async def extract(self, texts, layers):
        async with AsyncClient(self.url) as client:
            assert len(await client.activations(texts, layers=layers)) == len(texts)


class Stock(Server):
    """It cannot steer. One salt for each alpha gives it the work of a server with a free hook."""

    @classmethod
    @contextmanager
    def start(cls, model, folder, flags):
        log, arguments = folder / f"{cls.__name__.lower()}.log", [model, *FLAGS.split(), *flags]
        with local_server(arguments, log, env=ENV | cls.environment(), command=VLLM) as server:
            yield cls(server.url, model)

    @staticmethod
    def environment():
        return stock_vllm_env()

    async def steering(self, name, layer, vector, alpha):
        return {}

    async def extract(self, texts, layers):
        """The bare prefill, which returns no activations."""
        await self.post([{"prompt": texts, "cache_salt": uuid.uuid4().hex, **_generation(1)}])


class Lens(Stock):
    """vllm-lens patches every vLLM process that can import it, so it has a folder of its own."""

    @staticmethod
    def environment():
        options = ["--no-deps", "--ignore-requires-python", "vllm-lens==1.3.0", "zstandard"]
        folder = str(built("vllm-lens", lambda draft: pip("install", "--target", draft, *options)))
        sys.path.append(folder)
        return {"PYTHONPATH": os.pathsep.join([folder, *stock_vllm_env().values()])}

    @staticmethod
    def runs_here():
        return not on_gpu() or version("vllm") < "0.33"  # it needs the V1 runner

    async def steering(self, name, layer, vector, alpha):
        from vllm_lens import SteeringVector

        row = torch.from_numpy(vector)[None]
        steering = SteeringVector(activations=row, layer_indices=[layer], scale=alpha)
        return {"vllm_xargs": {"apply_steering_vectors": json.dumps([steering.model_dump()])}}

    async def extract(self, texts, layers):
        from vllm_lens import decode_activations

        fields = _generation(1) | {"vllm_xargs": {"output_residual_stream": json.dumps(layers)}}
        for reply in await self.post([{"prompt": text, **fields} for text in texts]):
            decode_activations(reply)["residual_stream"][:, 1:].float().mean(1)


class Transformers:
    """A forward hook and one batched call for each alpha, as the study was run."""

    @classmethod
    @contextmanager
    def start(cls, model, folder, flags):
        self = cls()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        self.model.to("cuda" if on_gpu() else "cpu")
        yield self

    async def sweep(self, job):
        block = self.model.get_decoder().layers[job.layer]
        for alpha, prompts in job.by_alpha():
            ids = torch.tensor(prompts, device=self.model.device)
            add = torch.from_numpy(alpha * job.vector).to(self.model.device, self.model.dtype)
            with torch.inference_mode(), block.register_forward_hook(lambda *io, v=add: io[2] + v):
                if job.new_tokens:
                    tokens = {"max_new_tokens": job.new_tokens, "min_new_tokens": job.new_tokens}
                    mask = torch.ones_like(ids)
                    self.model.generate(ids, attention_mask=mask, do_sample=False, **tokens).cpu()
                else:
                    self.model(ids, logits_to_keep=1, use_cache=False).logits.log_softmax(-1).cpu()
