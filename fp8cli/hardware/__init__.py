"""The archs and cards, their scaled-mm rules, and which one this machine has."""
