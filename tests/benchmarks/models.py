"""The benchmark's models. Each entry builds a model, and a function that gives its loss on a fixed batch."""

import torch
import torch.nn.functional as F
from torch import nn

from wandb_watch.demo.gpt import GPT, next_token_loss


def gpt(device, depth=4, batch=8, length=128):
    model = GPT(width=256, depth=depth, heads=4, context=length, vocabulary=256)
    for block in model.blocks:
        block.mlp = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    tokens = torch.randint(256, (batch, length + 1), device=device)
    return model.to(device), lambda model: next_token_loss(model, tokens)


def narrow_gpt(device):
    """Its step is nearly all dispatch, as that of a larger model is on a GPU."""
    model, tokens = GPT(width=48, depth=12, heads=12, context=16), torch.randint(128, (2, 17), device=device)
    return model.to(device), lambda model: next_token_loss(model, tokens)


def resnet(device):
    import transformers as hf

    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[32, 64, 128, 256], depths=[2] * 4, layer_type="basic")
    images, labels = torch.randn(16, 3, 96, 96, device=device), torch.randint(2, (16,), device=device)
    return hf.ResNetForImageClassification(config).to(device), lambda model: F.cross_entropy(
        model(images).logits, labels
    )


class Tiny(nn.Sequential):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def tiny_layers(device, depth=300):
    x = torch.randn(32, 16, device=device)
    model = nn.Sequential(*(Tiny(nn.Linear(16, 16), nn.ReLU()) for _ in range(depth)))
    return model.to(device), lambda model: model(x).square().mean()


def _language_model(config, device):
    import transformers as hf

    with torch.device(device):
        model, tokens = hf.AutoModelForCausalLM.from_config(config), torch.randint(30000, (8, 1024))

    def loss(model):
        with torch.autocast(device, torch.bfloat16):
            return model(tokens, labels=tokens, use_cache=False).loss

    return model, loss


def gpt2_small(device):
    import transformers as hf

    return _language_model(hf.GPT2Config(), device)


def llama_1b(device):
    import transformers as hf

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    return _language_model(hf.LlamaConfig(**sizes), device)


MODELS = {build.__name__: build for build in (gpt, narrow_gpt, resnet, tiny_layers, gpt2_small, llama_1b)}
