"""Registers ReLIT with Transformers' Auto classes, without importing Transformers or PyTorch for it."""

from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

MODEL_CLASS, CLASSIFIER_CLASS = "ReLITForCausalLM", "ReLITForSequenceClassification"


class _LazyModelClass:
    """A proxy for a model class until it is used.

    The Auto classes are often imported halfway through a Transformers module that our model needs, so the model
    cannot be imported at that moment.
    """

    def __init__(self, config_class: type, class_name: str) -> None:
        self.config_class, self.class_name = config_class, class_name

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(import_module(__package__), self.class_name), name)


def register_auto_classes() -> None:
    """Register now if the Auto classes are loaded, and otherwise as soon as something imports them."""
    register_post_import_hook(_register_config, "transformers.models.auto.configuration_auto")
    register_post_import_hook(_register_lazy_models, "transformers.models.auto.modeling_auto")


def _register_config(module: ModuleType) -> None:
    from .configuration_relit import ReLITConfig

    module.AutoConfig.register(ReLITConfig.model_type, ReLITConfig, exist_ok=True)


def _register_lazy_models(module: ModuleType) -> None:
    from .configuration_relit import ReLITConfig

    register_model(module, model_class := _LazyModelClass(ReLITConfig, MODEL_CLASS))
    register_classifier(module, classifier_class := _LazyModelClass(ReLITConfig, CLASSIFIER_CLASS))
    # `transformers serve` looks a config's architecture up on the package. That is set on the package's class, as
    # Transformers sometimes builds a second copy of itself.
    for lazy_class in (model_class, classifier_class):
        setattr(type(import_module("transformers")), lazy_class.class_name, lazy_class)


def register_model(modeling_auto: ModuleType, model_class: Any) -> None:
    for auto_class in (modeling_auto.AutoModel, modeling_auto.AutoModelForCausalLM):
        auto_class.register(model_class.config_class, model_class, exist_ok=True)
    # Trainer's label smoothing shifts the labels only for the names in here, and `pipeline` looks here too.
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_class.config_class.model_type] = MODEL_CLASS


def register_classifier(modeling_auto: ModuleType, model_class: Any) -> None:
    modeling_auto.AutoModelForSequenceClassification.register(model_class.config_class, model_class, exist_ok=True)
    model_type = model_class.config_class.model_type
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[model_type] = CLASSIFIER_CLASS  # for `pipeline`
