"""Tiny random checkpoints of the architectures that we serve, with SmolLM2's tokenizer."""

from tests.support.stacks import built

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPTH, WIDTH = 6, 64


def tiny_checkpoint(kind):
    """`kind` is qwen2, qwen3, mistral, gemma3_text, gemma3 (the multimodal wrapper) and so on."""
    return str(built(f"checkpoints/tiny-{kind}", lambda folder: _write(kind, folder)))


def deep_checkpoint():
    """So narrow that thousands of steps are quick, and deep enough to cut into eight bands."""
    shape = {"num_hidden_layers": 16, "hidden_size": 32, "intermediate_size": 32}
    shape |= {"num_attention_heads": 1, "max_position_embeddings": 4096}
    return str(built("checkpoints/deep", lambda folder: _write("qwen2", folder, **shape)))


def _write(kind, folder, **shape):
    import torch
    import transformers as hf

    text = {
        "vocab_size": 49152,
        "hidden_size": WIDTH,
        "intermediate_size": 128,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,  # wide enough that a wrong steer moves the logits
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    if kind.startswith("gemma3"):
        text |= {"sliding_window": 64, "query_pre_attn_scalar": 32}
    if kind == "qwen3_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    if kind == "cohere":
        text |= {"logit_scale": 1.0}
    if kind in ("qwen2", "cohere"):  # vLLM derives its head size from the width
        text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    text |= shape
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    if kind == "gemma3":
        vision = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": DEPTH,  # as deep as the decoder, which must not confuse us
            "num_attention_heads": 2,
            "image_size": 28,
            "patch_size": 14,
        }
        config = hf.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, initializer_range=0.1
        )
        model = hf.Gemma3ForConditionalGeneration(config)
    else:
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **text))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
