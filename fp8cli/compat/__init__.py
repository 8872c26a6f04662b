"""Every call into a private or version-dependent part of torch, transformers or peft."""
