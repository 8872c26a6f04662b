"""What a LoRA run trains: its settings, its layers, and any adapter that it starts from."""
