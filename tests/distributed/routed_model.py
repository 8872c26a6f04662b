"""Remote code whose ranks call different blocks: its experts lie outside the decoder's blocks."""

from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class RoutedConfig(LlamaConfig):
    model_type = "routed"


class RoutedEmbedding(nn.Embedding):
    def __init__(self, count, width):
        super().__init__(count, width)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(5))

    def forward(self, ids):
        """The row's first token picks which experts run, in which order, and how often. The last one never does."""
        hidden = super().forward(ids)
        for index in ((0, 1), (1, 0, 1), (), (2,), (3, 3))[ids[0, 0] % 5]:
            hidden = hidden + self.experts[index](hidden)
        return hidden


class RoutedForCausalLM(LlamaForCausalLM):
    config_class = RoutedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens = RoutedEmbedding(config.vocab_size, config.hidden_size)
        self.post_init()
