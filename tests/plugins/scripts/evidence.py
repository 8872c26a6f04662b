"""What a script saw for itself, apart from fp8's own report: each scaled-mm, and which weights changed."""

import contextlib
import json
import os
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class GpuRules(TorchDispatchMode):
    """Records each scaled-mm. A CPU takes any shape, so torch's own check for a GPU is run beside it, on meta."""

    def __init__(self):
        super().__init__()
        self.gemms = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__name__ == "Float8TrainingTensor" for kind in types):
            return NotImplemented  # torchao's tensors turn mm into scaled-mm first
        if function is torch.ops.aten._scaled_mm.default:
            if args[0].is_cpu:
                function(*tree_map_only(torch.Tensor, lambda t: t.to("meta"), args), **(kwargs or {}))
            self.gemms.append({"shape": [*args[0].shape, args[1].shape[1]], "rowwise": args[2].numel() > 1})
        return function(*args, **(kwargs or {}))


def weights(model):
    def whole(parameter):
        return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter

    return {name: (whole(p).detach().float().cpu().clone(), p.requires_grad) for name, p in model.named_parameters()}


@contextlib.contextmanager
def evidence(model):
    """Fills the dict that it yields, and writes it to evidence-RANK.json."""
    before, facts = weights(model), {}
    with GpuRules() as rules:
        yield facts
    after = weights(model)
    changed = {name for name in before if not torch.equal(before[name][0], after[name][0])}
    facts["products"] = rules.gemms
    facts["trainable"] = sorted(name for name in before if before[name][1])
    facts["changed"] = sorted(changed)
    facts["world"] = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    Path(f"evidence-{rank}.json").write_text(json.dumps(facts))
