"""Tells someone who writes an option of transformers' Trainer, TRL or axolotl what it is called here."""

from collections.abc import Callable, Iterable, Mapping

from fp8cli.errors import suggest

MOST_LISTED = 100
_LONGEST_LINE = 450

# Our option, and its names elsewhere.
_SAME = {
    "model": "base_model model_name model_name_or_path",
    "data": "datasets dataset dataset_name dataset_path train_dataset train_file data_files",
    "eval_data": "test_datasets eval_dataset validation_file",
    "eval_fraction": "val_set_size val_size test_size",
    "eval_every": "eval_steps eval_strategy evaluation_strategy evals_per_epoch",
    "keep_best": "load_best_model_at_end metric_for_best_model greater_is_better",
    "patience": "early_stopping_patience",
    "output": "output_dir",
    "overwrite": "overwrite_output_dir",
    "resume": "resume_from_checkpoint auto_resume_from_checkpoints",
    "save_every": "save_steps save_strategy saves_per_epoch",
    "keep_checkpoints": "save_total_limit",
    "push_to_hub": "hub_model_id",
    "tracker": "report_to use_tensorboard use_wandb",
    "steps": "max_steps",
    "epochs": "num_train_epochs num_epochs",
    "seq_len": "sequence_len max_length max_seq_length max_seq_len cutoff_len block_size",
    "batch_size": "per_device_train_batch_size micro_batch_size",
    "grad_accum": "gradient_accumulation_steps",
    "lr": "learning_rate",
    "schedule": "lr_scheduler_type lr_scheduler",
    "warmup": "warmup_ratio",
    "betas": "adam_beta1 adam_beta2",
    "clip": "max_grad_norm",
    "optimizer": "optim",
    "seed": "data_seed",
    "compile": "torch_compile",
    "activation_checkpointing": "gradient_checkpointing gradient_checkpointing_kwargs",
    "max_memory": "gpu_memory_limit",
    "strategy": "fsdp fsdp_config deepspeed",
    "processes": "num_processes nproc_per_node",
    "lora": "lora_r lora_rank adapter use_peft",
    "lora_targets": "lora_target_modules target_modules lora_target lora_target_parameters",
    "lora_config": "peft_use_dora peft_use_rslora use_dora use_rslora lora_modules_to_save modules_to_save "
    "peft_layers_to_transform",
    "lora_base": "load_in_4bit load_in_8bit",
    "add_token": "tokens special_tokens new_special_tokens",
    "column": "dataset_text_field",
    "chat_template": "chat_template_jinja chat_template_path",
}
# What to say of the names that have no option here.
_ADVICE = {
    "Use {warmup}, which is a share of the steps.": "warmup_steps",
    "Name the adapter's folder as the model.": "lora_model_dir",
    "Leave it out: every linear of the blocks is a target by default.": "lora_target_linear",
    "Leave it out: a GPU trains in bf16 and float8. See {recipe}.": "bf16 fp16 tf32 fp8 dtype torch_dtype",
    "Leave it out: samples are packed, or else grouped by length.": "packing sample_packing eval_sample_packing "
    "group_by_length pad_to_sequence_len padding_free",
    "Leave it out: the fastest kernels are chosen for you.": "flash_attention attn_implementation use_liger_kernel",
    "Leave it out: only answers are learnt.": "train_on_inputs completion_only_loss assistant_only_loss",
    "Leave it out: every step is logged.": "logging_steps logging_strategy logging_dir",
    "Leave it out: evaluation uses {batch_size}.": "per_device_eval_batch_size eval_batch_size",
    "Leave it out: a new repository is private, unless you add {public}.": "hub_private_repo",
    "Leave it out: AdamW's epsilon is 1e-8.": "adam_epsilon",
    "Run hf auth login, or set HF_TOKEN.": "hub_token",
    "Use {tracker}, and set WANDB_PROJECT and WANDB_NAME.": "wandb_project wandb_name run_name",
    "Leave it out: tokens are cached under FP8_CACHE.": "dataset_prepared_path",
    "Leave it out: nothing here needs it.": "do_train do_eval model_type tokenizer_type dataloader_num_workers "
    "remove_unused_columns save_safetensors",
}
_HINTS = {
    other: hint
    for hint, others in ({f"Use {{{ours}}}.": others for ours, others in _SAME.items()} | _ADVICE).items()
    for other in others.split()
}


def option_name(word: object) -> str:
    """Return the field's name that a flag or a YAML key stands for."""
    return str(word).lstrip("-").replace("-", "_")


def hint_for(word: str, known: Iterable[str], spell: Callable[[str], str]) -> str:
    """Return a sentence on what to write in place of `word`. `spell` turns a field's name into a flag or a key."""
    spelled, name = {each: spell(each) for each in known}, option_name(word)
    if name == "model" and name not in spelled:
        name = "base_model"
    try:
        return _HINTS[name].format_map({"model": "the argument MODEL"} | {x: f"'{y}'" for x, y in spelled.items()})
    except KeyError:  # The name is no other trainer's, or this command lacks the option.
        return suggest(word, spelled.values())


def describe_unknown(subject: str, noun: str, hints: Mapping[str, str]) -> str:
    """Return a message that names every unknown key or flag, each with its hint."""
    parts = [f"'{word[:100]}'. {hint}" for word, hint in hints.items()]
    line = f"{subject} has the unknown {noun} " + f" It also has the unknown {noun} ".join(parts)
    if len(line) <= _LONGEST_LINE or len(parts) == 1:
        return line
    return "\n  ".join([f"{subject} has these unknown {noun}s:", *parts])
