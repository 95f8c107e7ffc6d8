"""`LinkBlock`: encode each sentence once, then pass a small state between the mentions of each word.

Encoding is the slow part. A step costs time linear in the text, and moves a fact through one sentence.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...nn.functional import gather_positions, rms_norm
from ..module import Block, Dynamics, LoopInputs, LoopResult
from .answer_decoder import AnswerDecoder
from .layers import EncoderLayer, LinkStep, SentenceAttention, StepConditioning, create_linear
from .loop import encode_prompts
from .outputs import run_decoding, run_prefill
from .word_graph import WordGraph
from .word_layout import LINKS, POSITION_COUNT, get_link_kinds
from .word_trace import WordTrace, trace_words

if TYPE_CHECKING:
    from ...config_fields import ConfigFields
    from ...text.text_format import TextFormat


class LinkBlock(Block):
    def __init__(self, config: ConfigFields, width: int, hint_label_count: int) -> None:
        super().__init__()
        self.link_kinds = get_link_kinds(config.sentence_order, config.previous_sentence, config.compare_numbers)
        message_width, encoder_width = len(self.link_kinds) * max(1, width // len(LINKS)), config.reading_width or width
        self.rare_word, self.in_question = (nn.Parameter(torch.randn(width)) for _ in range(2))
        self.places = nn.Parameter(0.7 * torch.randn(2 * POSITION_COUNT, width))
        self.widen = nn.Identity() if encoder_width == width else create_linear(width, encoder_width)
        self.reading = nn.ModuleList(EncoderLayer(encoder_width, config.heads) for _ in range(config.reading_layers))
        self.routes = SentenceAttention(encoder_width, config.heads)
        self.conditioning_widths = [message_width, width, 4 * width]
        self.anchors = create_linear(encoder_width, sum(self.conditioning_widths), 0.5)
        self.steps = nn.ModuleList(LinkStep(width, message_width) for _ in range(config.layers))
        self.answer = create_linear(width, width)
        self.hint_head = nn.Parameter(torch.zeros(hint_label_count, width))
        self.decoder = AnswerDecoder(width, config.heads)

    def encode_words(self, x: Tensor, is_masked: Tensor, graph: WordGraph) -> StepConditioning:
        """`x` holds each word's input state. All masked words share one, so only their links distinguish them."""
        position_embeddings = F.one_hot(graph.places, POSITION_COUNT).flatten(2).to(x.dtype) @ self.places
        x = torch.where(is_masked[..., None], self.rare_word, x)
        states = rms_norm(0.7 * x + 0.5 * position_embeddings + graph.asks[..., None] * self.in_question)
        states = self.widen(states.to(position_embeddings.dtype))
        # Older ONNX exporters fail on `torch.where` with two scalars.
        mask = -1e4 * (graph.sentence[:, None] != graph.sentence[..., None]).to(states.dtype)[:, None]
        for layer in self.reading:
            states = layer(states, mask)
        message, scale, shift = self.anchors(states).split(self.conditioning_widths, -1)
        return StepConditioning(message.contiguous(), 1 + scale, shift.contiguous(), self.routes(states, mask))

    def forward(self, conditioning: StepConditioning, z: Tensor, graph: WordGraph, step: int) -> Tensor:
        """One thinking step. Several `layers` alternate, as an unshared stack."""
        return self.steps[(step - 1) % len(self.steps)](conditioning, z, graph)

    def compute_hint_logits(self, z: Tensor) -> Tensor:
        return 3 * F.linear(z, self.hint_head)

    def compute_answer_state(self, x: Tensor, z: Tensor) -> Tensor:
        """The paper's `y`, for tokens with the input states `x` whose words have the states `z`."""
        return rms_norm(x + 3 * self.answer(z))

    def run_loop(self, inputs: LoopInputs) -> LoopResult:
        if self.training and torch.is_grad_enabled() and not inputs.config.prompt_end_ids:
            raise ValueError(
                "The link block must know where the context and the question stand in a prompt. Train it with "
                "ReLITTrainer, or call pack_dataset(model, rows) before you use Trainer."
            )
        return run_decoding(self, inputs) if inputs.layout.words is None else run_prefill(self, inputs)

    def build_dynamics(self, inputs: LoopInputs, token_count: int, output_positions: list[int]) -> Dynamics:
        if not inputs.layout.words:
            raise ValueError("The link block has no prompt format until it has seen training rows.")
        positions = torch.tensor([output_positions], device=inputs.x.device)
        prompts = encode_prompts(self, inputs, inputs.layout.words)

        def get_outputs(z: Tensor) -> Tensor:
            z = prompts.gather_token_states(z, positions)
            return torch.cat([self.compute_answer_state(gather_positions(inputs.x, positions), z), z])

        return Dynamics(
            inputs.get_initial_z(prompts.conditioning.scale),
            lambda z: self(prompts.conditioning, z, prompts.graph, 1),
            get_outputs,
            True,
            prompts.graph.row[..., None] == 0,
        )

    def trace_words(
        self, inputs: LoopInputs, text_format: TextFormat, token_ids: list[int], steps: int
    ) -> WordTrace | None:
        return trace_words(self, inputs, text_format, token_ids, steps)
