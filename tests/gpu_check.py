"""`make gpu-check`: our hook and trunk on a card, with only PyTorch and Transformers.

Random weights of Qwen2.5-32B's shape. Parity runs in float32 on four blocks; timing runs in
bfloat16 on as many as asked for. The decode step has no KV cache to read, so the hook's share of
it is an upper bound. With vLLM installed, the parity tests and the benchmarks follow.
"""

import argparse
import importlib.util
import subprocess
import sys
import time
from functools import partial
from statistics import median

import numpy as np
import torch
import transformers

from steerline_server.engine import hook, sharing
from steerline_server.engine.order import Edit, Layout, Order, Phase, Projection, Share
from steerline_server.engine.routing import Router, Span, Tracked, steered_layers
from steerline_server.engine.step import Step

QWEN_32B = {"hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40}
TOY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8}
TOLERANCE = 1e-3


class PackedAttention(torch.nn.Module):
    """Like vLLM's, it takes [tokens, heads × size]. Here all sequences have one length."""

    def __init__(self, size):
        super().__init__()
        self.size, self.length = size, 1

    def forward(self, *qkv):
        heads = (x.view(-1, self.length, x.shape[1] // self.size, self.size) for x in qkv)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in heads), is_causal=True, enable_gqa=True
        )
        return mixed.transpose(1, 2).reshape(len(qkv[0]), -1)


def packed(module, query, key, value, *_, **__):
    return module.packed.forward(
        *(x[0].transpose(0, 1).flatten(1) for x in (query, key, value))
    ), None


class Rig:
    def __init__(self, shape, depth, dtype, device):
        config = transformers.Qwen2Config(
            **shape, num_hidden_layers=depth, num_key_value_heads=8, vocab_size=1024
        )
        with torch.device(device):
            self.model = transformers.AutoModel.from_config(
                config, dtype=dtype, attn_implementation="packed"
            )
        self.device, self.width = torch.device(device), config.hidden_size
        self.blocks = dict(enumerate(self.model.layers))
        self.attention = {n: PackedAttention(b.self_attn.head_dim) for n, b in self.blocks.items()}
        for layer, block in self.blocks.items():
            block.self_attn.packed = self.attention[layer]
        self.random = np.random.default_rng(0)

    def attach(self):
        layout = Layout.fit(tuple(self.blocks), self.width, 256, 2, 8192)
        self.tables = hook.Tables(layout, self.device)
        self.router = Router(self.tables, layout, lambda array, out: out.copy_(self.put(array)))
        hook.attach(self.blocks, layout, self.tables)

    def put(self, array):
        host = torch.from_numpy(array)
        return (host.pin_memory() if self.device.type == "cuda" else host).to(
            self.device, non_blocking=True
        )

    def forward_of(self, prompts):
        """The model on these prompts, at fixed addresses."""
        for attention in self.attention.values():
            attention.length = prompts.shape[1]
        ids = self.put(prompts.reshape(1, -1))
        positions = self.put(np.tile(np.arange(prompts.shape[1]), (1, len(prompts))))
        masks = {"full_attention": None}
        return lambda: self.model(ids, masks, positions, use_cache=False).last_hidden_state[0]

    def spans(self, prompts, layer):
        """Each request has its own add and ablation."""
        self.router.free = list(range(256))
        spans = []
        for i, prompt in enumerate(prompts):
            rows = self.random.normal(size=(2, self.width)).astype(np.float32)
            rows[1] /= np.linalg.norm(rows[1])
            phase = Phase((Edit(layer, (Projection(1, 0, -np.inf, np.inf),), 0),), rows.tobytes())
            order = Order(rows.tobytes(), phase, phase, share=Share.ALWAYS)
            spans.append(Span(Tracked(str(i), order, prompt), 0, len(prompt)))
        self.router.route(spans)
        return spans

    def reference(self, forward, spans, layer):
        """A plain forward hook, with the tables routed to nothing."""
        rows = [np.frombuffer(s.request.order.rows, np.float32).reshape(2, -1) for s in spans]
        add, unit = self.put(np.repeat(rows, spans[0].count, 0)).unbind(1)

        def steer(_block, _inputs, h):
            return h - (h * unit).sum(-1, keepdim=True) * unit + add

        self.router.route([])
        with self.blocks[layer].register_forward_hook(steer):
            return forward()

    def shared(self, forward, spans):
        step = Step(self.tables, steered_layers(spans), self.attention)
        step.share(sharing.plan(spans, range(len(self.blocks))), self.put)
        self.tables.detour = step
        try:
            return forward()
        finally:
            self.tables.detour = None

    def replayable(self, forward):
        """Compiled and, on a card, captured in a CUDA graph."""
        compiled = torch.compile(forward, fullgraph=True, dynamic=False)
        for _ in range(3):
            compiled()
        if self.device.type != "cuda":
            return compiled
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = compiled()
        return lambda: (graph.replay(), output)[1]

    def milliseconds(self, *calls, repeats=20):
        """The median of each, taken in turns."""
        times = [[] for _ in calls]
        for _ in range(repeats + 1):
            for call, taken in zip(calls, times, strict=True):
                start = time.perf_counter()
                call()[0, 0].item()  # waits for the device
                taken.append(time.perf_counter() - start)
        return [1000 * median(taken[1:]) for taken in times]


def check_parity(rig):
    rig.attach()
    prompts = np.tile(rig.random.integers(1024, size=16), (8, 1))
    forward = rig.forward_of(prompts)
    replay = rig.replayable(forward)
    for layer in (2, 0, 3, 1):  # new tables under the same graph
        spans = rig.spans(prompts, layer)
        found = {"replayed": replay().clone(), "shared": rig.shared(forward, spans)}
        expected = rig.reference(forward, spans, layer)
        assert (forward() - expected).abs().max() > 100 * TOLERANCE, "the steering is not felt"
        for path, output in found.items():
            error = (output - expected).abs().max().item()
            print(f"layer {layer}, {path}: largest error {error:.1e}")
            assert error < TOLERANCE


def time_hook_and_trunk(stock, rig):
    """Two models of one shape, of which `rig` gets the hook."""
    rig.attach()
    layer = round(0.64 * len(rig.blocks)) - 1
    tokens = rig.random.integers(1024, size=(64, 1))
    unhooked, decode = (one.replayable(one.forward_of(tokens)) for one in (stock, rig))
    spans = rig.spans(tokens, layer)
    plain, hooked = rig.milliseconds(unhooked, lambda: (rig.router.route(spans), decode())[1])
    print(f"decode, 64 steerings: {hooked:.2f} ms against {plain:.2f} ({hooked / plain - 1:+.1%})")

    sweep = np.tile(rig.random.integers(1024, size=200), (21, 1))
    prefill = partial(rig.shared, rig.forward_of(sweep), rig.spans(sweep, layer))
    plain, shared = rig.milliseconds(stock.replayable(stock.forward_of(sweep)), prefill)
    print(f"prefill, 21 × 200 tokens: {shared:.1f} ms against {plain:.1f} ({plain / shared:.2f}×)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="for timing; each takes 2 GB")
    parser.add_argument("--toy", action="store_true", help="try this script itself, on the CPU")
    options = parser.parse_args()
    if not options.toy and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here.")
    shape, device = (TOY, "cpu") if options.toy else (QWEN_32B, "cuda")
    print("a toy model on the CPU" if options.toy else torch.cuda.get_device_name())
    transformers.AttentionInterface.register("packed", packed)
    with torch.no_grad():
        check_parity(Rig(shape, 4, torch.float32, device))
        torch.compiler.reset()
        time_hook_and_trunk(*(Rig(shape, options.layers, torch.bfloat16, device) for _ in range(2)))
    if not options.toy and importlib.util.find_spec("vllm"):
        torch.compiler.reset()
        torch.cuda.empty_cache()
        subprocess.run([sys.executable, "-m", "pytest", "tests/server/test_parity.py"], check=True)
        subprocess.run([sys.executable, "-m", "tests.benchmarks"], check=True)


if __name__ == "__main__":
    main()
