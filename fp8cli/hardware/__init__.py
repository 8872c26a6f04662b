"""GPU architectures (archs) and cards, their scaled-mm rules, and detection of this machine's GPU."""
