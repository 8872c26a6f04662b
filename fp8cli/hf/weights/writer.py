"""Writes a checkpoint's weight files again, with the tensors that training changed.

The files keep their names, and the tensors their keys, layouts and dtypes. A tensor that did not change is copied byte
for byte, whether the model loads it or not. FP8 tensors are dequantized, and a pickle becomes safetensors.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from fp8cli.compat.fsdp import is_shard, local_shard, shard_offset
from fp8cli.compat.hf_models import unsaved_keys
from fp8cli.compat.key_mapping import Group, Tensors, key_groups
from fp8cli.hf.weights import files as weight_files
from fp8cli.hf.weights.files import INDEX, SINGLE_FILE, SafetensorsFile, SafetensorsWriter, TensorSpec, make_header
from fp8cli.hf.weights.finite import is_weight, require_finite
from fp8cli.hf.weights.reader import Weights, row_ranges
from fp8cli.kernels.optim.adamw import round_stochastically


def is_sharded(model: torch.nn.Module) -> bool:
    return any(map(is_shard, model.parameters()))


def gather(tensor: Any) -> torch.Tensor:
    """All-gather a sharded tensor onto its mesh's device. `DTensor.full_tensor` would crash on a GPU over gloo."""
    if not is_shard(tensor):
        return tensor.detach()
    mesh, rows = tensor.device_mesh, local_shard(tensor)
    shards, each = mesh.shape[-1], -(-len(tensor) // mesh.shape[-1])
    own = rows.new_zeros((each, *rows.shape[1:]), device=mesh.device_type)
    own[: len(rows)] = rows
    whole = own.new_empty((shards, *own.shape))
    dist.all_gather(list(whole), own, mesh.get_group(mesh.ndim - 1))
    return whole.flatten(0, 1)[: len(tensor)]


def gather_adapters(model: Any) -> dict[str, torch.Tensor]:
    """Return the gathered state dict from which peft picks an adapter's tensors. Frozen shards are left out."""
    state = model.state_dict(keep_vars=True)
    return {key: gather(x).cpu() for key, x in state.items() if x.requires_grad or not is_shard(x)}


class WeightsWriter:
    def __init__(
        self, source: Weights, model: PreTrainedModel, new: Collection[str] = (), dropped: Collection[str] = ()
    ) -> None:
        """Lay the files out. `new` names tensors that were not loaded, and `dropped` keys to omit (an old head's)."""
        self.source, self.model = source, model
        own = model.state_dict(keep_vars=True)
        specs = {key: TensorSpec(source.unquantized_dtype(key), shape) for key, shape in source.shapes.items()}
        groups = key_groups(model, specs)
        dropped = {*dropped, *(key for group in groups if group.name in new for key in group.keys)}
        groups = [group for group in groups if group.keys[0] not in dropped]
        self._specs = {key: spec for key, spec in specs.items() if key not in dropped}
        self._unloaded = [(group.name, key) for group in groups if group.name not in own for key in group.keys]
        # Each group that the model loads, with the names of the tensors that it fills.
        self._loaded = [(group, self._names_filled_by(group, own)) for group in groups if group.name in own]
        added = _without_keys(model, own, [name for _, names in self._loaded for name in names], new)
        self._loaded += [(Group(model, name, None, {name: None}), [name]) for name in added]
        for name in added:
            dtype = source.main_dtype if own[name].is_floating_point() else own[name].dtype
            self._specs[name] = TensorSpec(dtype, tuple(own[name].shape))
        self._added = set(added)
        self._loaded_as = {name: tensor.dtype for name, tensor in own.items()}  # A model may cast its own later.
        self._headers, self._indexes = self._lay_out()

    @property
    def file_names(self) -> list[str]:
        return [*self._headers, *self._indexes]

    def freeze_unsaved(self, but: Collection[str] = ()) -> None:
        """Freeze the parameters that the model makes anew at each load, such as Marian's sinusoidal positions.

        transformers leaves them trainable and out of the files, so whatever they learnt would be lost.
        """
        own = dict(self.model.named_parameters(remove_duplicate=False))
        saved = {own[name] for _, names in self._loaded for name in names if name in own}
        for name, parameter in own.items():
            if parameter not in saved and name not in but:
                parameter.requires_grad_(False)

    def require_finite_extras(self) -> None:
        """Check the weights that the model does not load, and that training therefore never sees."""
        for name, key in self._unloaded:
            for rows in row_ranges(self._specs[key].shape) if is_weight(name, (), ()) else ():
                require_finite(key, self.source.read(key, rows), self.source.model)

    @torch.no_grad()
    def round_model(self) -> None:
        """Round the model's parameters to the dtypes that they will be saved in."""
        for name, parameter, dtype in self._to_round():
            values = local_shard(parameter)
            values.copy_(_rounded(name, values, dtype, shard_offset(parameter)))

    @contextlib.contextmanager
    def rounding_model(self) -> Iterator[None]:
        """Round the parameters for a while. Their exact values wait on the host."""
        exact = {x: local_shard(x).detach().to("cpu", copy=True) for _, x, _ in self._to_round()}
        self.round_model()
        try:
            yield
        finally:
            for parameter, values in exact.items():
                local_shard(parameter).detach().copy_(values)

    def _to_round(self) -> Iterator[tuple[str, torch.Tensor, torch.dtype]]:
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        for group, names in self._loaded:
            dtype = self._specs[group.keys[0]].dtype
            for name in [name for name in names if name in parameters and parameters[name].dtype != dtype]:
                if dtype.is_floating_point and dtype.itemsize <= parameters[name].itemsize:
                    yield name, parameters[name], dtype

    def gathered(self) -> Iterator[Tensors]:
        """Yield the model's whole tensors, a group at a time. If it is sharded, all ranks must exhaust the iterator."""
        own = self.model.state_dict(keep_vars=True)
        for _, names in self._loaded:
            yield {name: gather(own[name]) for name in names}

    def read_from(self, read: Callable[[str], torch.Tensor | None]) -> Iterator[Tensors]:
        """Do as `gathered` for a meta model, with the values that `read` gives by name, or None for a frozen tensor."""
        own, rounding = self.model.state_dict(keep_vars=True), dict[torch.Tensor, tuple[str, torch.dtype]]()
        for name, parameter, dtype in self._to_round():
            rounding.setdefault(parameter, (name, dtype))
        for _, names in self._loaded:
            tensors = {name: values for name in names if (values := read(name)) is not None}
            for name in [name for name in tensors if own[name] in rounding]:
                first_name, dtype = rounding[own[name]]
                tensors[name] = _rounded(first_name, tensors[name], dtype, 0)
            yield tensors

    def write(self, folder: Path, trained: Iterator[Tensors] | None = None) -> None:
        """Write the files. `trained` comes from `gathered`; without it, the source's own values are written."""
        writers = defaultdict(list)  # A key may stand in more than one file.
        for name, header in self._headers.items():
            writer = SafetensorsWriter(folder / name, header)
            for key in writer.specs:
                writers[key].append(writer)
        for (group, _), tensors in zip(self._loaded, trained, strict=True) if trained else ():
            for key, tensor in self._changed(group, tensors).items() if tensors else ():
                for writer in writers.pop(key):
                    writer.write(key, tensor)
        for key, (dtype, shape) in self._specs.items():
            for writer in writers[key]:
                for rows in row_ranges(shape):
                    writer.write(key, self.source.read(key, rows).to(dtype), rows.start)
        for name, content in self._indexes.items():
            (folder / name).write_bytes(content)

    def _changed(self, group: Group, tensors: Tensors) -> Tensors:
        """Return the tensors of a group that training changed, in the keys, shapes and dtypes of the files."""
        tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
        changed = {}
        for key, tensor in group.to_files(tensors, self.source.shapes, self.source.read).items():
            dtype, shape = self._specs[key]
            if key in self._added or not self._is_as_loaded(key, tensor.reshape(shape), self._loaded_as[group.name]):
                changed[key] = tensor.reshape(shape).to(dtype)
        return changed

    def _is_as_loaded(self, key: str, tensor: torch.Tensor, loaded_as: torch.dtype) -> bool:
        for rows in row_ranges(tuple(tensor.shape)):
            loaded = self.source.read(key, rows).to(loaded_as).to(tensor.dtype)
            if not loaded.equal(tensor[rows] if tensor.ndim else tensor):
                return False
        return True

    def _names_filled_by(self, group: Group, own: Collection[str]) -> list[str]:
        shapes = {key: torch.empty(self.source.shapes[key], device="meta") for key in group.keys}
        return [name for name in group.to_model(shapes) if name in own]

    def _lay_out(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """Return each weight file's header, and the index, by name. Unchanged ones keep the source's bytes."""
        files, unpacked = self.source.files, {blocks: key for key, blocks in self.source.packed.items()}
        headers, file_of, is_same = {}, dict[str, str](), True
        for number, (name, file) in enumerate(files.items(), start=1):
            keys = [unpacked.get(key, key) for key in file.specs if key not in self._added]
            keys += sorted(self._added) if number == len(files) else []
            specs = {key: self._specs[key] for key in keys if key in self._specs}
            if isinstance(file, SafetensorsFile) and specs == file.specs:
                headers[name] = file.header
            else:
                name = name if isinstance(file, SafetensorsFile) else weight_files.file_name(number, len(files))
                headers[name], is_same = make_header(specs, file.metadata), False
            file_of |= dict.fromkeys(specs, name)
        if is_same:
            return headers, self.source.indexes
        names = [name if name.endswith(".safetensors.index.json") else INDEX for name in self.source.indexes]
        index = weight_files.make_index(file_of, sum(spec.nbytes for spec in self._specs.values()))
        return headers, {} if SINGLE_FILE in headers else dict.fromkeys(names, index)


def _rounded(name: str, values: torch.Tensor, dtype: torch.dtype, offset: int) -> torch.Tensor:
    """From float32 to bf16 the rounding is stochastic, as rounding to nearest would undo small updates."""
    if (values.dtype, dtype) != (torch.float32, torch.bfloat16):
        return values.to(dtype)
    seed = torch.Generator().manual_seed(zlib.crc32(name.encode()) + offset)
    return round_stochastically(
        values, torch.randint(2**16, values.shape, generator=seed, dtype=torch.int32).to(values.device)
    )


def _without_keys(model: PreTrainedModel, own: Tensors, filled: Sequence[str], new: Collection[str]) -> list[str]:
    """Name the parameters and new buffers that no key fills. Tied ones are named once, by the tie's source."""
    seen = {id(own[name]) for name in (*filled, *unsaved_keys(model)) if name in own}
    names = []
    for name in sorted(own, key=lambda name: (name in model.all_tied_weights_keys, name)):
        if (name in new or own[name].requires_grad) and id(own[name]) not in seen:
            seen.add(id(own[name]))
            names.append(name)
    return names
