"""The float8 layers: the linear, the experts, and the head with its loss. Start reading at `linear_gemms`."""
