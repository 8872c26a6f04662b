"""Mixes the tokens of packed rows without mixing their samples: softmax attention, and linear attention."""
