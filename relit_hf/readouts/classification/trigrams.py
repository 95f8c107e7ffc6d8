"""Hashed character trigrams of tokens. They relate spellings that a decoder's embeddings keep apart."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

BUCKET_COUNT = 1024
TRIGRAMS_PER_TOKEN = 8


class TrigramCounter(nn.Module):
    """The table is saved with the weights, so the counts do not depend on how a later tokenizer decodes."""

    buckets: Tensor  # (tokens, TRIGRAMS_PER_TOKEN); `BUCKET_COUNT` is padding

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.register_buffer("buckets", torch.full((token_count, TRIGRAMS_PER_TOKEN), BUCKET_COUNT))

    def index_vocabulary(self, tokenizer: Any) -> None:
        token_count = min(len(tokenizer), len(self.buckets))
        texts = tokenizer.batch_decode([[token_id] for token_id in range(token_count)])
        self.buckets[:token_count] = torch.tensor([_hash_trigrams(text) for text in texts])

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return each token's counts, of shape (batch, length, BUCKET_COUNT)."""
        buckets = self.buckets[input_ids.to(self.buckets.device)]
        counts = torch.zeros(*buckets.shape[:2], BUCKET_COUNT + 1, device=buckets.device)
        return counts.scatter_add(2, buckets, torch.ones_like(buckets, dtype=counts.dtype))[..., :BUCKET_COUNT]


def _hash_trigrams(text: str) -> list[int]:
    text = f" {text.strip().casefold()} "
    buckets = [zlib.crc32(text[start : start + 3].encode()) % BUCKET_COUNT for start in range(len(text) - 2)]
    return (buckets + [BUCKET_COUNT] * TRIGRAMS_PER_TOKEN)[:TRIGRAMS_PER_TOKEN]
