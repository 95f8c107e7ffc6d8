"""`ReLITForCausalLM`: a frozen decoder with a recursive adapter, for text generation."""

from dataclasses import fields
from importlib import import_module
from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.models.auto import modeling_auto
from transformers.utils.deprecation import deprecate_kwarg

from .auto_classes import register_model
from .generation_relit import ReLITGenerationMixin
from .model.base_model import warn_if_unconverged
from .model.chat_detection import detect_chat_format, detect_chat_format_in_base
from .model.inputs import shift_targets, validate_label_positions
from .model.losses import LossOptions, compute_losses
from .model.multi_adapter import MultiAdapterMixin
from .model.outputs import ReLITCausalLMOutput
from .model.pretrained_model import ReLITPreTrainedModel
from .model.prompting import PromptMixin
from .model.trace import collect_thoughts
from .model.trl_integration import register_trl_hooks
from .options import ThinkingOptions

LOSS_OPTION_NAMES = tuple(option.name for option in fields(LossOptions))


class ReLITForCausalLM(MultiAdapterMixin, PromptMixin, ReLITPreTrainedModel, ReLITGenerationMixin):
    """A frozen decoder with a ReLIT adapter. Create it with `get_relit_model` or `from_pretrained`.

    Args:
        config: The adapter's config.
        lm: The backbone, or a PEFT model around it.
        tokenizer: The tokenizer that formats prompts and is saved with the adapter.
        source: Where the backbone can be loaded from.
    """

    accepts_loss_kwargs = True

    def __new__(cls, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Every loader names this class, and gets the classifier for an adapter that has a class head."""
        if cls is ReLITForCausalLM and config is not None and config.readout_spec.has_class_head:
            return super().__new__(import_module(__package__).ReLITForSequenceClassification)
        return super().__new__(cls)

    @staticmethod
    def _get_loader_class() -> type["ReLITForCausalLM"]:
        """The class that can build any adapter, which a subclass cannot."""
        return ReLITForCausalLM

    def post_init(self) -> None:
        super().post_init()
        self.model.register_forward_hook(detect_chat_format_in_base, with_kwargs=True)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        thinking_steps: int | None = None,
        halt_threshold: float | None = None,
        noise: float | None = None,
        output_thoughts: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Run the backbone and the adapter.

        Args:
            input_ids: Token ids of shape (batch, length).
            attention_mask: A 2D mask that covers the cached and the new tokens.
            position_ids: The tokens' positions. Without a mask they may restart at 0, to concatenate sequences.
            cache: The key-value cache of an earlier call.
            inputs_embeds: Embeddings to use instead of `input_ids`.
            labels: The targets of the loss, which are shifted here. -100 is ignored.
            use_cache: Whether to return a cache.
            logits_to_keep: The number of last positions, or a tensor of the positions, that get logits.
            thinking_steps: Run exactly this many steps, or at most this many if `halt_threshold` is given.
            halt_threshold: A token halts once its halting score reaches this value. 1 disables halting.
            noise: The standard deviation of the noise to add to the initial `z`.
            output_thoughts: Whether to return a `ThinkingTrace`.
            **kwargs: `output_hidden_states`, `output_attentions`, and the fields of a batch from `ReLITCollator`.

        Returns:
            A `ReLITCausalLMOutput`, or a tuple with `return_dict=False`.
        """
        return_dict = kwargs.pop("return_dict", None) is not False
        loss_options = LossOptions(**{name: kwargs.pop(name) for name in LOSS_OPTION_NAMES if name in kwargs})
        shift_labels = kwargs.pop("shift_labels", None)  # if it were named above, Trainer would require it
        targets = shift_labels if shift_labels is not None or labels is None else shift_targets(labels)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids, **kwargs}
        inputs |= {"cache": cache, "inputs_embeds": inputs_embeds, "logits_to_keep": logits_to_keep}
        is_packed, vocabulary = kwargs.get("packing") is not None, loss_options.vocabulary
        if not self.adapter_enabled:
            if is_packed:
                raise ValueError("Packed rows need the adapter, which is switched off.")
            inputs |= {"labels": labels, "use_cache": use_cache, "num_items_in_batch": loss_options.num_items_in_batch}
            return self.model.backbone.run_without_adapter(inputs, return_dict)

        if "peft_config" in vars(self):
            raise ValueError("Apply LoRA first and wrap the result: get_relit_model(get_peft_model(backbone, ...)).")
        if kwargs.get("output_hidden_states") or kwargs.get("output_attentions"):
            self._load_whole_backbone()
        output, results = self.model.run_adapter(
            thinking=ThinkingOptions(thinking_steps, halt_threshold, noise),
            has_labels=targets is not None,
            record_all_steps=output_thoughts,
            use_cache=False if use_cache is None and targets is not None else use_cache,
            **inputs,
        )
        warn_if_unconverged(output)
        logits = self.model.compute_logits(output.loop.answer, output, vocabulary)
        if not is_packed:  # `pack_dataset` has set the format of packed rows
            detect_chat_format(self.model, input_ids, logits)
        results |= {"steps": output.loop.steps, "settled": output.loop.converged, "readings": output.readings}
        if targets is not None:
            if targets.shape != logits.shape[:2]:
                raise ValueError(f"The labels have shape {tuple(targets.shape)}, and the logits {tuple(logits.shape)}.")
            if not is_packed:
                validate_label_positions(targets.to(logits.device), output.layout)
            results |= compute_losses(self.model, output, logits, targets, loss_options)
            if self.model.is_training and not results["loss"].requires_grad:
                self._validate_trainable()
        if output_thoughts:
            vocabulary = self.answer_vocabulary if vocabulary is None else vocabulary
            results["thoughts"] = collect_thoughts(self.model, output, vocabulary)
        model_output = ReLITCausalLMOutput(logits=logits, **results)
        return model_output if return_dict else model_output.to_tuple()


register_model(modeling_auto, ReLITForCausalLM)
register_trl_hooks()
