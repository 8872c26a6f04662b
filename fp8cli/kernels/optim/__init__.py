"""The AdamW update, its 8-bit moments, and gradient norms."""
