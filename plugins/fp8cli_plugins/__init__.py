"""The built-in plugins. They use fp8cli's public API alone, and import their targets only inside hooks."""
