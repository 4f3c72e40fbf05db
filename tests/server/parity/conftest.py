"""One server for each stack, cramped so that prefills are chunked and requests preempted."""

import pytest

from steerline import Client
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.oracle import oracle_for
from tests.support.parity import BLOCK, STACKS, Bench
from tests.support.servers import serve
from tests.support.stacks import on_gpu


@pytest.fixture(scope="package", params=STACKS.values(), ids=STACKS)
def bench(request, tmp_path_factory):
    stack = request.param
    checkpoint = stack.model if stack.model == SMOL else tiny_checkpoint(stack.model)
    flags = f"""--max-model-len 256 --max-num-seqs 8 --max-num-batched-tokens {stack.chunk}
        --block-size {BLOCK} --num-gpu-blocks-override {11 * stack.groups + 1}
        --enable-prompt-tokens-details""".split()
    env = stack.env() | ({} if on_gpu() else stack.extra_env)
    folder = tmp_path_factory.mktemp("parity")
    with (
        serve(checkpoint, folder, *flags, *stack.flags, compiled=stack.compiled, env=env) as server,
        Client(server.url) as client,
    ):
        yield Bench(stack, server, client, oracle_for(checkpoint))
