import pytest
import torch

from d2q.modeling import TimmBackbone


@pytest.mark.parametrize("translation_invariant", [True, False])
def test_encoder_output_is_independent_of_position_and_tile_size(make_network, translation_invariant):
    backbone = TimmBackbone("test_resnet", pretrained=False, norm="frozen")
    options = dict(own_axes=True, translation_invariant=translation_invariant)
    network = make_network(backbone, perturbed=True, **options).eval()
    patch, outputs = torch.randint(256, (64, 64, 3), dtype=torch.uint8), []
    network.encoder.register_forward_hook(lambda _module, _inputs, tokens: outputs.append(tokens))
    for size, offset in [(1088, 512), (1280, 640)]:
        image = torch.full((1, size, size, 3), 128, dtype=torch.uint8)
        image[0, offset : offset + 64, offset : offset + 64] = patch
        with torch.no_grad():
            network(image)
        finest_level = outputs.pop()[0, : (size // 8) ** 2].unflatten(0, (size // 8, size // 8))
        outputs.append(finest_level[offset // 8 :, offset // 8 :][:8, :8])
    assert torch.allclose(*outputs, atol=1e-4) == translation_invariant
