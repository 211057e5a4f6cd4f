"""DistilBERT with LoRA, on batches that are padded to their longest text."""

import time

import peft
import torch
import transformers

torch.manual_seed(0)
base = transformers.AutoModelForSequenceClassification.from_pretrained(
    "distilbert/distilbert-base-uncased"
)
lora = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
model = peft.get_peft_model(base, lora).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
texts = [{"ids": torch.randint(1000, 9000, (int(n),))} for n in torch.randint(8, 64, (48,))]


def collate(rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([row["ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2}


# PASTE
for _ in range(3):
    start = time.perf_counter()
    for batch in torch.utils.data.DataLoader(texts, batch_size=4, collate_fn=collate):  # type: ignore[arg-type,var-annotated]
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    print(time.perf_counter() - start)
