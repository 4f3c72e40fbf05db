"""The reference: Transformers with a plain forward hook, written from the API's formulas alone."""

from functools import cache, partial

import numpy as np
import torch
import transformers


class Oracle:
    def __init__(self, checkpoint, dtype=torch.float32):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.blocks = self.model.get_decoder().layers
        self.depth = len(self.blocks)
        self.layer = round(0.64 * self.depth) - 1
        self.vectors = {}
        typical = self.run(self.random_tokens(0, 16), 16)[1][:, 1:]
        self.scales, self.width = np.linalg.norm(typical, axis=-1).mean(1), typical.shape[-1]

    def random_tokens(self, seed, count):
        return np.random.default_rng(seed).integers(100, 20_000, count).tolist()

    def random_vector(self, name, layers, seed):
        """As long as the stream is at each layer, so that alpha is a fraction of it."""
        rows = np.random.default_rng(seed).normal(size=(len(layers), self.width))
        rows *= self.scales[layers, None] / np.linalg.norm(rows, axis=1, keepdims=True)
        self.vectors[name] = dict(zip(layers, rows.astype(np.float32), strict=True))
        return self.vectors[name]

    def run(self, tokens, prompt_length, steering=()):
        """Log-probabilities from the prompt's last token on; block outputs [layer, token, d]."""
        replying = torch.arange(len(tokens)) >= prompt_length - 1
        where = {"all": replying | True, "generation": replying, "prompt": ~replying}
        outputs = []

        def hook(layer, _block, _inputs, h):
            for entry in sorted(steering, key=lambda entry: entry.get("op", "add") == "add"):
                vector = self.vectors[entry["vector_id"]]
                if layer in entry.get("layers", vector):
                    steered = _apply(entry, h, torch.from_numpy(vector[layer]).to(h.dtype))
                    h = torch.where(where[entry.get("positions", "all")][:, None], steered, h)
            outputs.append(h[0].float().numpy())
            return h

        handles = [b.register_forward_hook(partial(hook, n)) for n, b in enumerate(self.blocks)]
        try:
            with torch.no_grad():
                keep = len(tokens) - prompt_length + 1
                logits = self.model(torch.tensor([tokens]), logits_to_keep=keep).logits[0]
        finally:
            for handle in handles:
                handle.remove()
        return logits.float().log_softmax(-1).numpy(), np.stack(outputs)

    def logprobs(self, prompt, reply, steering=()):
        table, _ = self.run([*prompt, *reply[:-1]], len(prompt), steering)
        return table[np.arange(len(reply)), reply]

    def score(self, prompt, choice, steering=()):
        tokens = self.tokenizer.encode(choice, add_special_tokens=False)
        return float(self.logprobs(prompt, tokens, steering).sum())


def _apply(entry, h, v):
    u = v / v.norm()
    along = (h @ u)[..., None]
    match entry.get("op", "add"):
        case "add":
            return h + entry["alpha"] * v
        case "ablate":
            return h - entry.get("alpha", 1) * along * u
        case "clamp":
            return h + (along.clamp(entry.get("min"), entry.get("max")) - along) * u


oracle_for = cache(Oracle)
