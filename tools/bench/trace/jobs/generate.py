"""SmolLM2 answers three prompts."""

import time
from typing import Any

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model: Any = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
prompts = ["A compiler is", "Three ways to make a program faster are", "Once upon a time there"]

# PASTE
for _ in range(3):
    start = time.perf_counter()
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        model.generate(**inputs, min_new_tokens=24, max_new_tokens=24, do_sample=False)
    print(time.perf_counter() - start)
