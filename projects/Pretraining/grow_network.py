"""Initialize a wider and deeper network from a trained one: `grow_network.py MODEL CONFIG OUT`.

The new channels and blocks start without effect (Chen et al., Net2Net), so little of the training is lost.
"""

import argparse
from pathlib import Path

import torch
from detectron2.config import instantiate
from torch import Tensor, nn

from d2q.engine.config import load_config
from d2q.modeling import OrientedDETR
from d2q.modeling.convolutions import C4Conv2d
from d2q.modeling.layers import DeformableAttentionBlock
from d2q.serialization.detector import load_detector


def _get_tensor_views(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with packed dimensions unflattened, so that each grows at its end."""
    tensors = network.state_dict()
    for path, module in network.named_modules():
        if isinstance(module, C4Conv2d):
            tensors[f"{path}.weight"] = module.weight.data.unflatten(1, module.filter_shape)
        elif isinstance(module, DeformableAttentionBlock):
            for name, parameter in module.samples.named_parameters(f"{path}.samples"):
                tensors[name] = parameter.data.unflatten(0, module.sample_shape)
    return tensors


@torch.no_grad()
def copy_into_larger_network(source: OrientedDETR, target: OrientedDETR) -> None:
    source_tensors = _get_tensor_views(source)
    for name, tensor in _get_tensor_views(target).items():
        if name in source_tensors:
            slices = tuple(map(slice, source_tensors[name].shape))
            if tensor.dim() > 1 and not name.endswith("samples.bias"):
                tensor[slices[0]] = 0  # the old outputs ignore the new inputs
            tensor[slices] = source_tensors[name]
        elif name.endswith("body.2.1.weight"):  # the last normalization of a new residual block
            tensor.zero_()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("model", "config", "output"):
        parser.add_argument(argument, type=Path)
    options = parser.parse_args()
    model = instantiate(load_config(str(options.config)).model)
    copy_into_larger_network(load_detector(options.model)[0], model.network)
    model.save_model_file(options.output)
