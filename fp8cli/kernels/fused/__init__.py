"""The RMSNorm, rotary embedding and SwiGLU of a fused block."""
