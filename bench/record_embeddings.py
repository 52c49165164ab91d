#!/usr/bin/env python3
"""Prints the start of MiniLM's embeddings by `transformers`, for the `candle_embed` example's test."""

import json

import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps.",
    "Hi",
    "Shares fell sharply on Tuesday, after the bank said that it would raise its rates.",
]
ELEMENTS = 24


def main() -> None:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(MODEL),
        transformers.AutoModel.from_pretrained(MODEL),
    )
    cases = []
    for sentence in SENTENCES:
        mean = model(**tokenizer(sentence, return_tensors="pt")).last_hidden_state[0].mean(0)
        embedding = torch.nn.functional.normalize(mean, dim=0)
        cases.append(json.dumps([sentence, [round(x, 7) for x in embedding[:ELEMENTS].tolist()]]))
    print("[\n" + ",\n".join(cases) + "\n]")


if __name__ == "__main__":
    main()
