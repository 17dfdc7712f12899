"""Tiny transformers models and a tokenizer of words, saved as a source would be."""

import tokenizers
import torch
import transformers

WORDS = ["a", "<end>", "<unk>", "<pad>", "<mask>", "user", "assistant", *"bcdefghij"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }} <end>{% endgeneration %}{% else %}{{ m.content }} <end>{% endif %} "
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
_SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, _SIZES),
    "phi": (transformers.AutoModelForCausalLM, _SIZES),
    "mixtral": (
        transformers.AutoModelForCausalLM,
        _SIZES | {"num_key_value_heads": 2, "num_local_experts": 3},
    ),
    "gpt2": (
        transformers.AutoModelForCausalLM,
        {"n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
        | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0),
    ),
    "bert": (
        transformers.AutoModelForMaskedLM,
        _SIZES | {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "pad_token_id": 3},
    ),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
        | {"pad_token_id": 3, "decoder_start_token_id": 3},
    ),
    "bart": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0, "init_std": 0.2}
        | {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
        | {f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")}
        | {"pad_token_id": 3, "decoder_start_token_id": 1, "forced_eos_token_id": None},
    ),
}


def make_tokenizer(**options):
    words = {word: number for number, word in enumerate(WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<end>", "unk_token": "<unk>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=TEMPLATE, **special | options
    )


def make_source(kind, folder="base", auto=None, tokenizer=None, **settings):
    usual, sizes = MODELS[kind]
    sizes = sizes | {"vocab_size": len(WORDS), "eos_token_id": 1, "bos_token_id": 1} | settings
    torch.manual_seed(0)
    model = (auto or usual).from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(folder)
    make_tokenizer(**tokenizer or {}).save_pretrained(folder)
    return model.eval()
