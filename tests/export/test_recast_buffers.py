import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from fp8cli.export.recast_buffers import recast_buffer
from tests.support import logits_of, save_folder, small_model, sqnr


class Table(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.table = nn.Buffer(torch.ones(4, dtype=dtype))


class Direct(Table):
    def forward(self, x):
        self.table = self.table.to(x.device).type_as(x)


class ThroughVariable(Table):
    def forward(self, x):
        table = self.table.to(x)
        self.register_buffer("table", table)


class ThroughMethod(Table):
    def forward(self, x):
        self.table = self.matched(self.table, x)

    def matched(self, table, x):
        return table.to(dtype=x.dtype)


class OnlyMoved(Table):
    def forward(self, x):
        self.table = self.table.to(x.device)


class NotStored(Table):
    def forward(self, x):
        table = self.table.to(x.dtype)
        return x + table


@pytest.mark.parametrize("cls", [Direct, ThroughVariable, ThroughMethod])
def test_a_buffer_is_found_however_it_is_recast(cls):
    assert recast_buffer(nn.Sequential(OnlyMoved(), NotStored(), cls(torch.bfloat16), cls())) == "3.table"


def test_ctrl_is_refused_in_the_format_that_would_not_run_it(fp8, fails, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or fp8-block needs kernels from the Hub
    model = small_model("ctrl", hidden_size=128, dff=128, head_dim=...)
    folder = save_folder(model, tmp_path / "model")
    message = fails("export", folder, "-o", "out", "--format", "fp8-dynamic")
    assert "its buffer transformer.pos_encoding" in message and "Use --format fp8-block or bf16" in message
    assert not (tmp_path / "out").exists()
    fp8("export", folder, "-o", "out", "--format", "fp8-block")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained("out")(torch.arange(200, 232)[None]).logits
    assert sqnr(logits, logits_of(model)) > 20
