"""The norm, rotation and activation of a fused block."""
