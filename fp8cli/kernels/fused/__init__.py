"""The norms, rotary embedding and activations of the fused units."""
