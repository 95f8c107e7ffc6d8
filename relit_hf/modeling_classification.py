"""`ReLITForSequenceClassification`: a frozen decoder with an adapter that gives each text one label."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.auto import modeling_auto

from .auto_classes import register_classifier
from .configuration_relit import ReLITConfig
from .factory import get_relit_model
from .model.loading import load_adapter_and_backbone, load_weights
from .modeling_relit import ReLITForCausalLM
from .readouts.classification.adapter import ClassificationAdapter
from .readouts.classification.labels import create_placeholder_labels

logger = logging.getLogger(__name__)

HEAD_PREFIX = "model.adapter.head."


class ReLITForSequenceClassification(ReLITForCausalLM):
    """A frozen decoder with a classification adapter. Create it with `from_backbone` or `from_pretrained`.

    It works wherever an adapter with labels does, as in `answer` and `ReLITTrainer`, but it does not generate.

    Args:
        config: The adapter's config, with `readout="classification"`.
        lm: The backbone, or a PEFT model around it.
        tokenizer: The tokenizer that is saved with the adapter. Without a padding token, it gets its end token as one.
        source: Where the backbone can be loaded from.

    Example:
        ```python
        model = ReLITForSequenceClassification.from_backbone("HuggingFaceTB/SmolLM2-135M")
        ReLITTrainer(model, train_dataset=rows).train()
        pipeline("text-classification", model, tokenizer=model.tokenizer)("My card has not arrived.")
        ```
    """

    adapter: ClassificationAdapter

    def post_init(self) -> None:
        if not self.config.readout_spec.has_class_head:
            raise ValueError(f"A classifier needs readout='classification', not {self.config.readout!r}.")
        super(ReLITForCausalLM, self).post_init()
        self.generation_config = GenerationConfig()  # `end_token_ids` reads it
        if self.tokenizer is None:
            return
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        if self.config.trained_steps is None:  # otherwise the table is about to be loaded
            self.adapter.trigrams.index_vocabulary(self.tokenizer)

    @classmethod
    def from_backbone(
        cls,
        backbone: Any,
        config: ReLITConfig | None = None,
        *,
        num_labels: int | None = None,
        id2label: Mapping[int, str] | None = None,
        label2id: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """Wrap a frozen backbone in a new classifier.

        `Trainer` needs the labels to be given here. `ReLITTrainer` also takes them from its rows.

        Args:
            backbone: A Hub repository, a directory, a loaded causal language model, or a PEFT model whose LoRA should
                train too.
            config: The adapter's config, which is copied. The default is `ReLITConfig(readout="classification")`.
            num_labels: The number of labels, from 2 to 1,000.
            id2label: The name of each label, by class index.
            label2id: The inverse of `id2label`.
            **options: The keyword arguments of `get_relit_model`, such as `tokenizer` and `dtype`.

        Returns:
            The untrained classifier, in evaluation mode.
        """
        config = config or ReLITConfig(readout="classification")
        if not config.readout_spec.has_class_head:
            raise ValueError(f"A classifier needs readout='classification', not {config.readout!r}.")
        model: Any = get_relit_model(backbone, config, **options)
        _set_labels(model.config, num_labels, id2label, label2id)
        model.adapter.head.resize(len(model.config.answer_labels or ()))
        return model

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        pretrained_model_name_or_path: str | Path,
        *,
        num_labels: int | None = None,
        ignore_mismatched_sizes: bool = False,
        **options: Any,
    ) -> Any:
        """Load a classifier and its backbone.

        Args:
            pretrained_model_name_or_path: An adapter's directory or Hub repository. Of an adapter that generates, only
                the backbone is used, for a new classifier; that needs `num_labels` or `id2label`.
            num_labels: The number of labels. The default is the saved number.
            ignore_mismatched_sizes: Whether a different number of labels gives an untrained head. Otherwise it raises.
            **options: `id2label` and `label2id`, which rename the labels, and the arguments of
                `ReLITForCausalLM.from_pretrained`.

        Returns:
            The model in evaluation mode, or `(model, loading_info)` with `output_loading_info`.
        """
        path, adapter_name = str(pretrained_model_name_or_path), options.pop("adapter_name", None)
        output_loading_info, mismatched_keys = options.pop("output_loading_info", False), []
        saved, lm, source = load_adapter_and_backbone(path, **options)
        config, tokenizer = saved.config, saved.tokenizer or (source and source.load_tokenizer())
        has_class_head = config.readout_spec.has_class_head
        if has_class_head and num_labels not in (None, len(config.answer_labels or ())):
            config.answer_labels = create_placeholder_labels(num_labels or 0)
        model: Any = (cls if has_class_head else ReLITForCausalLM)(config, lm, tokenizer, source)
        model.validate_backbone(lm)
        if not has_class_head:
            model = cls._replace_generative_adapter(model, num_labels, path)
        else:
            head_weights = model.adapter.head.state_dict(prefix=HEAD_PREFIX)
            label_count = len(config.answer_labels or ())
            saved_count = len(saved.weights.get(f"{HEAD_PREFIX}bias", range(label_count)))
            if saved_count != label_count:
                if saved_count and not ignore_mismatched_sizes:
                    raise ValueError(
                        f"{path} has {saved_count} labels, not {label_count}. For an untrained head, pass "
                        "ignore_mismatched_sizes=True."
                    )
                logger.warning("The head of %s is replaced by an untrained one for %d labels.", path, label_count)
                saved.weights, mismatched_keys = saved.weights | head_weights, list(head_weights)
                config.reset_validation()
            load_weights(model, saved.weights, path)
        if adapter_name is not None:
            model._rename_only_adapter(adapter_name)
        loading_info = {"missing_keys": [], "unexpected_keys": [], "mismatched_keys": mismatched_keys}
        return (model, loading_info) if output_loading_info else model

    @classmethod
    def _replace_generative_adapter(cls, model: ReLITForCausalLM, num_labels: int | None, path: str) -> Any:
        if num_labels is None and model.config.custom_id2label is None:
            raise ValueError(
                f"{path} has readout={model.config.readout!r}, so it is no classifier. Load it with AutoModel, or pass "
                "num_labels or id2label for a new classifier on its backbone."
            )
        logger.warning("%s is no classifier, so only its backbone is used. The new classifier is untrained.", path)
        id2label = model.config.custom_id2label
        return cls.from_backbone(model.unload(), num_labels=num_labels, id2label=id2label, tokenizer=model.tokenizer)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Classify a batch of texts.

        Args:
            input_ids: Token ids of shape (batch, length), padded on either side.
            attention_mask: 0 at padding. Without it, every token counts as text.
            labels: Class indices of shape (batch,). -100 is ignored.
            **kwargs: `thinking_steps`, `output_hidden_states`, `output_attentions`, and the fields of a batch from
                `ReLITCollator`.

        Returns:
            A `SequenceClassifierOutput` with `logits` of shape (batch, labels), or a tuple with `return_dict=False`.
        """
        if not self.config.answer_labels:
            raise ValueError("The classifier has no labels yet. Pass num_labels or id2label, or use ReLITTrainer.")
        if not self.adapter_enabled:
            raise ValueError("The adapter is switched off, and the backbone has no class head. Call model.backbone.")
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **kwargs}
        if "packing" in kwargs:  # a packed row has several outputs
            return super().forward(labels=labels, **inputs)
        if labels is not None and (labels.is_floating_point() or labels.shape[1:] not in ((), (1,))):
            raise ValueError(
                f"labels must be one class index for each text, not {labels.dtype} of shape {tuple(labels.shape)}."
            )
        targets = None if labels is None else labels.reshape(-1, 1).long()
        inputs |= {"shift_labels": targets, "vocabulary": self.answer_vocabulary, "return_dict": True}
        output = super().forward(**{"use_cache": False, **inputs})
        result = SequenceClassifierOutput(
            loss=output.loss,
            logits=output.logits[:, 0],
            hidden_states=output.hidden_states,
            attentions=output.attentions,
        )
        return result.to_tuple() if kwargs.get("return_dict") is False else result

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: the head gives class logits."""
        raise ValueError(
            "A classifier does not generate. Use answer, predict or pipeline('text-classification'), or train an "
            "adapter that generates its labels, with --preset general."
        )


def _set_labels(
    config: ReLITConfig, num_labels: int | None, id2label: Mapping[int, str] | None, label2id: Mapping[str, int] | None
) -> None:
    inverted_label2id = {index: label for label, index in (label2id or {}).items()}
    if id2label or inverted_label2id:
        config.id2label = dict(id2label or inverted_label2id)
    elif num_labels is not None and not config.answer_labels:
        config.answer_labels = create_placeholder_labels(num_labels)
    if num_labels not in (None, config.num_labels) or (inverted_label2id and inverted_label2id != config.id2label):
        raise ValueError(f"{num_labels=} and {label2id=} must agree with id2label={config.id2label}.")


register_classifier(modeling_auto, ReLITForSequenceClassification)
