"""Models with random weights, for checks and benchmarks that download nothing."""

import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

QWEN_1_5B = {"vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


def save_random_model(folder: Path, shape: Mapping[str, Any], device: str = "cpu") -> tuple[Any, int]:
    """Write a Qwen2 in bf16, with a token for each letter and no end token. Return its config and parameter count."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**shape)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    letters = tokenizers.models.BPE({letter: index for index, letter in enumerate(string.ascii_lowercase)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(folder)
    return config, model.num_parameters()
