"""A pretrained vision transformer: its features and gradients under each recipe, against FP32's.

pip install transformers scikit-image
python vit.py
"""

from typing import Any

import torch
from skimage import data
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

import fp8scope

MODEL = "facebook/dinov2-small"
RECIPES = ("bf16", "delayed", "current", "rowwise", "block", "mxfp8", "mxfp4", "nvfp4")


def load_photographs() -> Tensor:
    """Four that come with scikit-image, scaled as ImageNet's."""
    photographs = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    images = [torch.tensor(p).permute(2, 0, 1)[None] / 255 for p in photographs]
    batch = torch.cat([functional.interpolate(i, (224, 224), mode="area") for i in images])
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return batch.sub(mean).div(std)


def features_and_gradients(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """The loss is that of a fixed linear probe which should tell the photographs apart."""
    model.zero_grad()
    features = model(images).pooler_output
    probe = torch.randn(len(images), features.shape[1], generator=torch.Generator().manual_seed(0))
    logits = functional.linear(features, probe / features.shape[1])
    functional.cross_entropy(logits, torch.arange(len(images))).backward()
    linears = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    gradients = [m.weight.grad.flatten() for m in linears if m.weight.grad is not None]
    return features.detach().flatten(), torch.cat(gradients)


def compare(result: Tensor, reference: Tensor) -> str:
    result, reference = result.double(), reference.double()
    sqnr = 20 * (reference.norm() / (result - reference).norm()).log10()
    return f"{functional.cosine_similarity(result, reference, dim=0):.4f} | {sqnr:.1f}"


def main() -> None:
    model, images = AutoModel.from_pretrained(MODEL), load_photographs()
    references = features_and_gradients(model, images)
    print("| Recipe | Features: cosine | dB | Weight gradients: cosine | dB |")
    print("|---|--:|--:|--:|--:|")
    for recipe in RECIPES:
        with fp8scope.convert(model, recipe, filter=lambda _, name: name.startswith("encoder.")):
            if recipe == "delayed":  # whose first scales are 1
                for _ in range(2):
                    features_and_gradients(model, images)
                    fp8scope.step()
            results = features_and_gradients(model, images)
        print(f"| `{recipe}` | {' | '.join(map(compare, results, references))} |", flush=True)


if __name__ == "__main__":
    main()
