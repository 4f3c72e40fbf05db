"""A vLLM plugin: `--load-format lively`, random weights that need no file.

vLLM's own dummy weights are so small that no steering would move the logits.
"""


def register():
    from torch.nn.init import normal_, ones_
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader("lively")
    class LivelyLoader(DummyModelLoader):
        def load_weights(self, model, model_config):
            super().load_weights(model, model_config)
            for name, parameter in model.named_parameters():
                if name.endswith("norm.weight"):
                    ones_(parameter)
                elif parameter.ndim == 2:  # each output about as large as each input
                    normal_(parameter, std=parameter.size(1) ** -0.5)
