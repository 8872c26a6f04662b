"""An ordinary script for Trainer or TRL, which knows nothing of `fp8 run`. compare.py gives it its settings."""

import copy
from typing import Any

import torch
import transformers
from clock import ALL_STEPS, FOLDER, HAS_GPU, SETTINGS, Clock
from tokenizers import Tokenizer, models, pre_tokenizers

BATCH_SIZE, SEQ_LEN = SETTINGS["batch_size"], SETTINGS["seq_len"]
PROMPT_SHARE = 1 / 8


class Timing(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.clock = Clock()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.clock.step_ended()


def word_tokenizer(size: int) -> Any:
    words = Tokenizer(models.WordLevel({str(index): index for index in range(size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=str(size - 1), pad_token=str(size - 2)
    )


def make_trainer(model: Any, arguments: dict[str, Any]) -> Any:
    size = model.config.vocab_size
    rows = torch.randint(size - 2, (ALL_STEPS * BATCH_SIZE, SEQ_LEN))
    if SETTINGS["trainer"] == "trainer":
        data: Any = [{"input_ids": row, "labels": row} for row in rows]
        return transformers.Trainer(model, transformers.TrainingArguments(**arguments), train_dataset=data)

    import trl
    from datasets import Dataset

    tokenizer, arguments = word_tokenizer(size), arguments | {"max_length": SEQ_LEN}
    if SETTINGS["trainer"] == "sft":
        data = Dataset.from_dict({"input_ids": rows.tolist()})
        return trl.SFTTrainer(model, trl.SFTConfig(**arguments), train_dataset=data, processing_class=tokenizer)
    # A pair is two rows, so a step has as many tokens as the other trainers'.
    split, firsts, seconds = int(PROMPT_SHARE * SEQ_LEN), *rows.chunk(2)
    parts = {"prompt": firsts[:, :split], "chosen": firsts[:, split:], "rejected": seconds[:, split:]}
    data = Dataset.from_dict({k: ["".join(f" {x}" for x in row) for row in part.tolist()] for k, part in parts.items()})
    config = trl.DPOConfig(**arguments | {"per_device_train_batch_size": BATCH_SIZE // 2})
    return trl.DPOTrainer(model, copy.deepcopy(model), config, train_dataset=data, processing_class=tokenizer)


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        config = transformers.AutoConfig.for_model(**SETTINGS["config"])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if SETTINGS.get("torchao"):
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model)  # TRL's loss never calls the head.
        for module in (*model.model.layers, model.model.norm):
            module.compile()
    arguments = {
        "output_dir": str(FOLDER),
        "per_device_train_batch_size": BATCH_SIZE,
        "max_steps": ALL_STEPS,
        "bf16": True,
        "use_cpu": not HAS_GPU,
        "torch_compile": SETTINGS.get("compile", False),
        "use_liger_kernel": SETTINGS.get("liger", False),
        "gradient_checkpointing": SETTINGS.get("checkpointing", False),
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    trainer = make_trainer(model, arguments)
    trainer.add_callback(Timing())
    trainer.train()


if __name__ == "__main__":
    main()
