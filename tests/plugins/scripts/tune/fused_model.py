"""Builds torchtune's models as its recipes do, and prints how each compares with an unconverted copy, as JSON."""

import copy
import json
import sys

import torch
from omegaconf import OmegaConf
from torchtune import config
from torchtune.modules.loss import CEWithChunkedOutputLoss
from torchtune.modules.peft import get_adapter_params, set_trainable_params

import fp8cli

DEVICE = sys.argv[1]
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
# The long context makes the rotary table too large to clone.
SHAPE = {"vocab_size": 256, "num_layers": 2, "num_heads": 4, "num_kv_heads": 1, "embed_dim": 128, "max_seq_len": 2**18}
FULL = {"_component_": "torchtune.models.llama3_1.llama3_1", **SHAPE}
LORA = FULL | {"_component_": "torchtune.models.llama3_1.lora_llama3_1", "apply_lora_to_mlp": True}
LORA |= {"lora_attn_modules": ["q_proj", "v_proj"], "lora_rank": 4, "lora_alpha": 12}
TIED = FULL | {"_component_": "torchtune.models.llama3_2.llama3_2"}
TOKENS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def build(settings, *args):
    return config.instantiate(OmegaConf.create(settings), *args)


def loss_and_gradients(model, name):
    labels = TOKENS.roll(1, 1).masked_fill(TOKENS % 5 == 0, -100)
    logits = model(TOKENS)
    if name == "dpo":
        loss = torch.nn.functional.cross_entropy(logits.mT, labels)
    else:
        other = sum(chunk.float().square().mean() for chunk in logits) if name == "distilled" else 0
        loss = other + CEWithChunkedOutputLoss()(logits, labels)
    return loss.item(), torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])


def compare(name, settings, **options):
    torch.manual_seed(0)
    with fp8cli.patch(layers="all", fuse=True, **options):
        model = build(settings).to(DEVICE, DTYPE)
        model.tok_embeddings.weight.data /= 8
        if adapters := get_adapter_params(model):
            set_trainable_params(model, adapters)
            for weight in adapters.values():
                torch.nn.init.normal_(weight, std=0.05)
        model.set_num_output_chunks(0 if name == "dpo" else 8)
        state = copy.deepcopy(model.state_dict())
        expected_loss, expected = loss_and_gradients(model, name)
        build({"_component_": "torch.optim.SGD"}, model.parameters())
        _loss = build({"_component_": "torchtune.rlhf.loss.DPOLoss"}) if name == "dpo" else None
        calls = []
        getattr(model.output, "linear", model.output).register_forward_hook(lambda *_: calls.append(1))
        loss, gradients = loss_and_gradients(model, name)
    return {
        "loss_error": abs(loss / expected_loss - 1),
        "worst_gradient_error": max(
            ((a - b).norm() / b.norm()).item() for a, b in zip(gradients, expected, strict=True)
        ),
        "fused": sum(layer.ran_fused for layer in model.layers),
        "units": sorted({unit.label for unit in model.layers[0].float8_fusion.program.units}),
        "head_calls": len(calls),
        "stored": sum(weight.dtype == torch.int8 for weight in model.parameters()),
        "keeps_state": all(torch.equal(x.cpu(), state[key].cpu()) for key, x in model.state_dict().items()),
    }


cases = {"full": FULL, "tied": TIED, "lora": LORA, "stored": LORA, "distilled": FULL, "dpo": LORA}
options = {"stored": {"lora_base": "fp8"}}
print(json.dumps({name: compare(name, settings, **options.get(name, {})) for name, settings in cases.items()}))
