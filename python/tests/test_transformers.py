"""Hugging Face models, against their own attention."""

import pytest
import torch
import transformers as hf

import attn
import attn.transformers

SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.5}
DECODERS = {
    "plain": lambda: hf.LlamaConfig(**GROUPED),
    "windows and caps": lambda: hf.Gemma2Config(**GROUPED, sliding_window=4, attn_logit_softcapping=0.3),
    "no sdpa": lambda: hf.XGLMConfig(
        vocab_size=99, d_model=32, ffn_dim=32, num_layers=2, attention_heads=4, init_std=0.5
    ),
    "sinks": lambda: hf.GptOssConfig(**GROUPED, sliding_window=4, num_local_experts=2, num_experts_per_tok=1),
}


def by_both(model, call, theirs="eager"):
    results = []
    for name in ("attn", theirs):
        model.config._attn_implementation = name
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(call(model.eval()))
    return results


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("padding", "cache"), [(0, "dynamic"), (3, "dynamic"), (0, "static")])
def test_decoders(kind, padding, cache):
    tokens, mask = torch.randint(3, 99, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    mask[0, :padding] = 0
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    logits = by_both(
        hf.AutoModelForCausalLM.from_config(DECODERS[kind]()),
        lambda model: model.generate(
            tokens, attention_mask=mask, cache_implementation=cache, **options
        ).logits,
    )
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


def test_packed_sequences_stay_apart():
    model = hf.AutoModelForCausalLM.from_config(DECODERS["plain"](), attn_implementation="attn")
    tokens, positions = torch.randint(99, (1, 7)), torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    packed = model(tokens, position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(packed[:, 3:], model(tokens[:, 3:]).logits, atol=1e-3, rtol=1e-3)


def test_biases_and_cross_attention():
    config = hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    tokens, mask = torch.randint(99, (2, 9)), (torch.arange(9) < torch.tensor([[9], [5]])).long()
    logits = by_both(
        hf.T5ForConditionalGeneration(config),
        lambda model: model(tokens, mask, decoder_input_ids=tokens[:, :4]).logits,
    )
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


def test_an_encoder_without_sdpa_is_not_causal():
    tokens = torch.randint(99, (2, 9))
    model = hf.SplinterModel(hf.SplinterConfig(**SMALL, initializer_range=0.5))
    torch.testing.assert_close(*by_both(model, lambda model: model(tokens)[0]), atol=1e-3, rtol=1e-3)


def test_autocast():
    tokens, model = torch.randint(99, (2, 9)), hf.AutoModel.from_config(hf.LlamaConfig(**SMALL))
    with torch.autocast("cpu", torch.bfloat16):
        states = by_both(model, lambda model: model(tokens, use_cache=False)[0], "sdpa")
    torch.testing.assert_close(*states, atol=0.05, rtol=0)


def test_training_is_refused():
    model = hf.AutoModel.from_config(hf.BertConfig(**SMALL), attn_implementation="attn")
    with pytest.raises(attn.UnsupportedError, match="dropout"):
        model.train()(torch.randint(99, (1, 4)))


TEXTS = ["The capital of France is", "Here is a list of all the colours of the rainbow, in order:"]


@pytest.mark.hub
def test_smollm2_generates_the_tokens_of_sdpa():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch = hf.AutoTokenizer.from_pretrained(name, padding_side="left")(
        TEXTS, padding=True, return_tensors="pt"
    )
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="attn")
    assert torch.equal(
        *by_both(model, lambda model: model.generate(**batch, max_new_tokens=20, do_sample=False), "sdpa")
    )


@pytest.mark.hub
def test_minilm_gives_the_embeddings_of_sdpa():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    model = hf.AutoModel.from_pretrained(name, attn_implementation="attn")
    torch.testing.assert_close(
        *by_both(model, lambda model: model(**batch).last_hidden_state, "sdpa"), atol=1e-4, rtol=1e-4
    )
