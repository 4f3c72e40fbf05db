"""Real texts through `/v1/batch` on vLLM 0.36, compiled and asynchronous, against Transformers.

python -m tests.benchmarks.posts_parity POSTS.jsonl VECTOR.npy
"""

import tempfile
from pathlib import Path

import numpy as np
import typer

from steerline import Client
from tests.benchmarks.workloads import POST_ALPHAS, chats_in
from tests.support.checkpoints import SMOL
from tests.support.oracle import Oracle
from tests.support.servers import serve
from tests.support.stacks import production_env

TOLERANCE = 1e-3
CHOICE = " You were not wrong."


def main(posts: Path, vector: Path, count: int = 4, tokens: int = 12):
    oracle = Oracle(SMOL)
    oracle.vectors["v"] = {oracle.layer: np.load(vector).astype(np.float32).ravel()}
    requests = [
        {"messages": chat, "steering": [{"vector_id": "v", "alpha": POST_ALPHAS[n % 4]}]}
        for n, chat in enumerate(chats_in(posts)[:count])
    ]
    flags = "--max-num-seqs", "8", "--max-num-batched-tokens", "1024"
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(SMOL, Path(folder), *flags, compiled=True, env=production_env()) as server,
        Client(server.url) as client,
    ):
        client.push_vector("v", oracle.vectors["v"])
        scored = [request | {"choices": [CHOICE]} for request in requests]
        cells = client.batch(requests + scored, max_tokens=tokens, temperature=0)
    errors = []
    for request, written, score in zip(requests, cells, cells[count:], strict=False):
        prompt = oracle.tokenizer.apply_chat_template(
            request["messages"], add_generation_prompt=True, return_dict=False
        )
        reply, steering = written.token_ids, request["steering"]
        table, _ = oracle.run(prompt + reply[:-1], len(prompt), steering)
        lost = (table.max(1) - table[range(len(reply)), reply]).max()  # by a greedy token
        expected = oracle.score(prompt, CHOICE, steering)
        errors += [lost, abs(score.choice_logprobs[0] - expected)]
        effect = abs(expected - oracle.score(prompt, CHOICE))
        print(
            f"{len(prompt)} tokens: reply {lost:.1e}, score {errors[-1]:.1e}, effect {effect:.2f}"
        )
    raise typer.Exit(int(max(errors) > TOLERANCE))


if __name__ == "__main__":
    typer.run(main)
