"""A training script that knows nothing of mfuse, and needs only torch. It runs on a CPU too.

Try it as `mfuse run --fuse -- python examples/plain_loop.py`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LAYERS, WIDTH, LENGTH, VOCABULARY = (8, 1024, 1024, 50257) if ON_GPU else (2, 128, 16, 257)
ROWS, STEPS = 8, 80


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, WIDTH // 64, 4 * WIDTH, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens)
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(self.norm(hidden))


def main() -> None:
    torch.manual_seed(0)
    model = LanguageModel().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(1, STEPS + 1):
        # The task is to count.
        batch = (torch.randint(64, (ROWS, 1), device=DEVICE) + torch.arange(LENGTH + 1, device=DEVICE)) % 64
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
