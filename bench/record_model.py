#!/usr/bin/env python3
"""Prints the greedy answers and f32 logits of Hugging Face `transformers`, for the `serve` example's test."""

import json

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Say hi.",
    "A farmer has three cows, two goats and five hens. How many animals does the farmer have in all?",
]
TOKENS = 10
LOGIT_STRIDE = 2048


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    cases = []
    for question in QUESTIONS:
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        result = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        case = {
            "question": question,
            "prompt": prompt,
            "answer": result.sequences[0, len(prompt) :].tolist(),
            "logit_stride": LOGIT_STRIDE,
            "logits": [[round(x, 5) for x in step[0, ::LOGIT_STRIDE].tolist()] for step in result.logits],
        }
        cases.append(json.dumps(case))
    print("[\n" + ",\n".join(cases) + "\n]")


if __name__ == "__main__":
    main()
