"""On two CPU threads, Inductor gives T5's relative position bias a wrong gradient.

It depends on the sizes: one compiled block and six tokens show it.
"""

import torch
import transformers


def main() -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4, dropout_rate=0.0
    )
    model = transformers.T5EncoderModel(config)
    for block in model.encoder.block:
        block.compile()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(3):
        tokens, targets = torch.randint(64, (2, 6)), torch.randn(2, 6, 32)
        optimizer.zero_grad()
        errors = model(tokens).last_hidden_state - targets
        loss = errors.square().sum(-1).mean()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
