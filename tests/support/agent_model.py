"""A tiny random model that often calls tools, because each of its calls is a single token.

No text is ever encoded to such a token, so a turn that is encoded again comes out with other ids.
"""

import json
import string

import tiny
import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ADDITIONS = (call("add", a=1, b=2), call("add", a=3, b=4))


def save_agent_model(folder, calls=ADDITIONS, *, call_logit=4.5, end_logit=5.5):
    """Save the model. The two logits are roughly those of each call and of the end of a turn; others are about 0."""
    tokens = ["<|im_start|>", "<|im_end|>", "<unk>", *calls, *string.printable[:97]]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    special = {"eos_token": "<|im_end|>", "unk_token": "<unk>", "extra_special_tokens": ["<|im_start|>"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHATML, **special)
    shape = tiny.WIDE | {"vocab_size": len(tokens), "max_position_embeddings": 4096, "bos_token_id": None}
    model = tiny.eager(tiny.save_model(folder, tokens=tokenizer, attention_dropout=0.0, **shape))
    with torch.no_grad():  # the first hidden unit is constant, so its column of the head is a bias
        model.model.embed_tokens.weight[:, 0] = 4
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        unit = model.model(torch.arange(len(tokens))[None]).last_hidden_state[0, :, 0].mean()
        bias = torch.zeros(len(tokens))
        bias[[0, 2]], bias[1], bias[3 : 3 + len(calls)] = -10, end_logit, call_logit
        model.lm_head.weight.mul_(0.5)[:, 0] = bias / unit
    model.save_pretrained(folder)
    return folder
