"""Small real models, and measures of error."""

import itertools
import json
import math

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from fp8cli import Float8Layer
from fp8cli.hardware.target import detect_gpu
from fp8cli.plans.recipes import recipes_of

SMALL = {
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
}
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
# For `small_model`: four experts, of which each token gets two.
MOE = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {**_ROUTED, "num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **_ROUTED,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "head_dim": ...,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}
# For `small_model`: four experts that are outside transformers' registry.
OWN_EXPERTS = {
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96, "pad_token_id": 0},
    "dbrx": {
        "d_model": 64,
        "hidden_size": ...,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "jetmoe": {"num_local_experts": 4, "kv_channels": 16, "head_dim": ..., "num_attention_heads": ...},
}
# For `small_model`: one layer of each kind.
GEMMA_4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 8,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
}
TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<eos>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SENTENCES = [f"{'The cat sat on the mat. ' * (1 + i % 2)}It was day {i}." for i in range(24)]


def small_model(model_type="llama", seed=0, **changes):
    torch.manual_seed(seed)
    settings = {name: value for name, value in {**SMALL, **changes}.items() if value is not ...}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))


def small_moe(model_type="mixtral", **changes):
    return small_model(model_type, **MOE[model_type] | changes)


def small_vision_model(model_type):
    """A text model under a vision tower: qwen3_5, qwen3_vl_moe or gemma3."""
    text = SMALL | {"vocab_size": 264}  # Their tokenizers add special tokens.
    vision = {"hidden_size": 32, "intermediate_size": 32}
    if model_type == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4, "num_position_embeddings": 4}
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [4, 2, 2]}
        text["rope_parameters"] = rope
    if model_type == "qwen3_5":
        sizes = {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
        sizes |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
        text |= sizes | {"layer_types": ["linear_attention", "full_attention"]}
    if model_type == "qwen3_vl_moe":
        text |= MOE["qwen3_moe"] | {"moe_intermediate_size": 24}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


def target_for(recipe, device):
    """The device's own arch if that has the recipe, and else an emulated one that has."""
    gpu = detect_gpu() if device == "cuda" else None
    if gpu and recipe in recipes_of(gpu.arch):
        return {}
    return {"arch": "sm100" if recipe == "mxfp8" else "sm90", "emulate": True}


def float8_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, Float8Layer)]


def meta_model(model_type="llama", **settings):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))


def byte_tokenizer(**settings):
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE({**vocabulary, "<eos>": 256}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", **settings)


def save_folder(model, path, **tokenizer_settings):
    model.save_pretrained(path)
    byte_tokenizer(**tokenizer_settings).save_pretrained(path)
    return path


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def tensors_in(folder):
    return {key: tensor for path in folder.glob("*model*.safetensors") for key, tensor in load_file(path).items()}


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path, texts):
    return write_records(path, [{"text": text} for text in texts])


def chat(*turns):
    """A user's and an assistant's turns, one after the other."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def marked_text(sample, tokenizer):
    """A sample's text. If the loss covers only answers, they are put in «»."""
    marks = [False] * len(sample.tokens) if sample.labels is None else sample.labels == sample.tokens
    runs = itertools.groupby(zip(sample.tokens.tolist(), marks, strict=True), key=lambda pair: pair[1])
    parts = [(learnt, tokenizer.decode([token for token, _ in run])) for learnt, run in runs]
    return "".join(f"«{text}»" if learnt else text for learnt, text in parts)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_run(folder):
    metrics = read_jsonl(folder / "metrics.jsonl")
    return json.loads((folder / "run.json").read_text()), metrics


def course(folder):
    return [(line["step"], line["loss"], line["grad_norm"], line["lr"], line["tokens"]) for line in read_run(folder)[1]]


def logits_of(model, ids=tuple(range(200, 232))):
    with torch.no_grad():
        return model.float().eval()(input_ids=torch.tensor([ids])).logits


def logits_and_gradients(model):
    """By name. The loss is a fixed random mix of the logits."""
    generator = torch.Generator().manual_seed(0)
    model.zero_grad()
    logits = model(input_ids=torch.randint(1, 256, (2, 23), generator=generator).to(model.device)).logits
    logits.backward(torch.randn(logits.shape, generator=generator).to(logits))
    return {"logits": logits} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def answer_loss(model, tokenizer, path):
    """The loss on the answers of a file of chats, by transformers alone."""
    total = count = 0
    for line in path.read_text().splitlines():
        messages = json.loads(line)["messages"]
        start = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"][:, :-1]  # less the line break
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
        total += model(input_ids=ids, labels=labels).loss.item() * (ids.shape[1] - start)
        count += ids.shape[1] - start
    return total / count


def sqnr(actual, exact):
    """In decibels."""
    actual, exact = actual.detach().double(), exact.detach().double()
    noise = (actual - exact).norm().item()
    return 20 * math.log10(exact.norm().item() / noise) if noise else math.inf


def forward_backward(module, x, dy=None):
    """The output, the input's gradient and each parameter's. With no `dy`, of `y.sum()`."""
    x = x.detach().requires_grad_()
    module.zero_grad()
    y = module(x)
    y.sum().backward() if dy is None else y.backward(dy)
    return [y, x.grad, *(parameter.grad for parameter in module.parameters())]


class ScaledMmCalls(TorchDispatchMode):
    """Records the two operands of each call of torch's scaled-mm."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._scaled_mm.default:
            self.calls.append(args[:2])
        return function(*args, **(kwargs or {}))
