"""MiniLM embeddings of queries, one at a time and of varied lengths."""

import random
import time

import torch
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModel.from_pretrained(NAME).eval()
random.seed(0)
words = "how does the compiler fuse two loops into one kernel on a small machine".split()  # noqa: SIM905
queries = [" ".join(random.choices(words, k=random.randint(4, 24))) for _ in range(250)]

# PASTE
for _ in range(3):
    start = time.perf_counter()
    for query in queries:
        with torch.no_grad():
            tokens = model(**tokenizer(query, return_tensors="pt")).last_hidden_state
            embedding = torch.nn.functional.normalize(tokens.mean(1))
    print(time.perf_counter() - start)
