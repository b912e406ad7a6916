"""Tiny random models and tokenizers, written to folders as a user would have them."""

import json

import pyarrow.parquet
import tokenizers
import torch
import transformers

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
BOS, EOS = 0, 1
ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789 []?+.\n"
VOCABULARY = 48

# Large weights make attention sharp, so that a token that sees the wrong context gets a clearly wrong log-prob.
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "initializer_range": 0.25}
_DECODER = _COMMON | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": None,
}
_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# vLLM's kernels take no narrower heads.
WIDE = {"hidden_size": 64, "head_dim": 32, "max_position_embeddings": 512, "initializer_range": 0.15}
CONFIGS = {
    "llama": _DECODER | {"attention_dropout": 0.3},
    "qwen3": _DECODER | _WINDOW | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen2": _DECODER,
    "gemma2": _DECODER
    | _WINDOW
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gpt2": _COMMON
    | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "scale_attn_by_inverse_layer_idx": True},
    "mistral": _DECODER | {"sliding_window": 8},
    "granite": _DECODER | {"logits_scaling": 3.0, "attention_multiplier": 0.5},
    "cohere": _DECODER | {"logit_scale": 0.4},
    "gpt_oss": _DECODER | _WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 1},  # attention sinks
    "qwen2_moe": _DECODER
    | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},  # a hybrid
    "bloom": _COMMON | {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # its own attention, with ALiBi
    "llama4_text": _DECODER | {"intermediate_size_mlp": 32, "num_local_experts": 2, "attention_chunk_size": 16},
    "mpt": _COMMON | {"d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 128},
    "phi3": _DECODER
    | {
        "max_position_embeddings": 512,
        "original_max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
    },
    "bert": _DECODER | {"pad_token_id": 2},
}


def tokenizer(*, template=CHAT_TEMPLATE, alphabet=ALPHABET, merges=(), adds="<s>:0 $A:0", **options):
    """Make a tokenizer with a token per character and per merge. It has no pad token, and adds a start token."""
    tokens = ["<s>", "</s>", "<unk>", *alphabet, *(left + right for left, right in merges)]
    tokens += [f"<{index}>" for index in range(VOCABULARY - len(tokens))]
    model = tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, list(merges), unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing(adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special | options)


def save_model(folder, family="llama", *, classifier=False, dtype=torch.float32, tokens=None, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes)
    auto = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    auto.from_config(config).to(dtype).save_pretrained(folder)
    (tokens or tokenizer()).save_pretrained(folder)
    return folder


def save_biased_model(folder):
    """Save a model whose q and k biases, like Qwen2-7B's, add 65,536 to every attention score of its first layer."""
    shape = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.1, "rope_parameters": {"rope_theta": 1e6}}
    model = eager(save_model(folder, "qwen2", **shape))
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.data.view(-1, 32, 128)[:, -1] = 0  # the pair of dimensions that rotates most slowly
        projection.bias.data.view(-1, 64)[:, 31] = 256
    model.bfloat16().save_pretrained(folder)
    return folder


def eager(folder, auto=transformers.AutoModelForCausalLM, **options):
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32, **options).eval()


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_parquet(file, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]
