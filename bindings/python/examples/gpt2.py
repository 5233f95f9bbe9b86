"""Pretrained GPT-2: its perplexity under each recipe, and a short fine-tune to diagnose.

pip install transformers
python gpt2.py perplexity
python gpt2.py finetune && fp8scope diagnose gpt2.db
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8scope

MODEL = "openai-community/gpt2"
FP8_RECIPES = ("delayed", "current", "rowwise", "rowwise_with_gw_hp", "block", "mxfp8")
RECIPES = ("fp32", "bf16", *FP8_RECIPES, "mxfp4", "nvfp4")


def load_batches(file: Path | None, count: int, length: int) -> torch.Tensor:
    """[count, 1, length] tokens: of a file, or of the Python reference, which every Python has."""
    chapters = ("objects", "execmodel", "types", "compound")
    text = file.read_text() if file else " ".join(" ".join(topics[c] for c in chapters).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    if len(tokens) < count * length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and {count * length} are needed")
    return torch.tensor(tokens[: count * length]).view(count, 1, length)


@torch.no_grad()
def perplexity(model: Any, batches: torch.Tensor, recipe: str, convert_head: bool) -> float:
    def wanted(_: torch.nn.Module, name: str) -> bool:
        return convert_head or name != "lm_head"

    with fp8scope.convert(model, recipe, filter=wanted, inference=True):
        if recipe == "delayed":  # whose first scales are 1
            model(batches[0])
            fp8scope.step()
        total = 0.0
        for tokens in batches:
            total += model(tokens, labels=tokens).loss.item()
            fp8scope.step()
    return math.exp(total / len(batches))


def compare_recipes(model: Any, batches: torch.Tensor) -> None:
    print("| Recipe | `lm_head` left in FP32 | every Linear |\n|---|--:|--:|")
    for recipe in RECIPES:
        spared, whole = (perplexity(model, batches, recipe, head) for head in (False, True))
        print(f"| `{recipe}` | {spared:.2f} | {whole:.2f} |", flush=True)


def finetune(model: Any, batches: torch.Tensor, recipe: str) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)
    with fp8scope.convert(model, recipe, config="default", database="gpt2.db"):
        for step, tokens in enumerate(batches):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            fp8scope.log("loss", loss)
            fp8scope.step()
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Pretrained GPT-2 in FP8 and FP4.")
    parser.add_argument("task", choices=["perplexity", "finetune"])
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--recipe", default="current", help="of the fine-tune")
    parser.add_argument("--steps", type=int, default=31, help="of the fine-tune")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    if arguments.task == "perplexity":
        compare_recipes(model, load_batches(arguments.text, 4, 512))
    else:
        finetune(model, load_batches(arguments.text, arguments.steps, 128), arguments.recipe)


if __name__ == "__main__":
    main()
