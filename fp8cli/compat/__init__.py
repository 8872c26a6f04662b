"""Every use of a private or version-dependent part of torch, transformers, accelerate or peft."""
