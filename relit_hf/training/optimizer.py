"""Muon for the linear layers and AdamW for the rest, as one optimizer.

`torch.optim.Muon` is not used because it is slower on a CPU. It orthogonalizes one matrix at a time, always in
bfloat16, which a CPU without bfloat16 instructions emulates. On such a CPU, its step took 6 to 7 times the process time
of this one on the matrices of the presets `general`, `deduction` and `links`. It also cannot skip orthogonalization
for one group, which `whiten_projection=False` needs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

# The quintic whose repeated application pushes singular values towards 1 (Jordan et al., Muon, 2024).
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 5
JOINT_LORA_RATE_SCALE = 0.1  # a joint LoRA's learning rate, as a fraction of the adapter's
CLASS_HEAD_LEARNING_RATE_SCALE = 0.1  # the head starts from a closed-form fit, which larger updates would destroy


def orthogonalize(matrices: list[Tensor]) -> list[Tensor]:
    """Apply the Newton-Schulz iteration to `matrices`, which must have the same smaller dimension.

    Iterating on the Gram matrices gives them all one shape, so one batched product serves every layer.
    """
    wide_matrices = [matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T for matrix in matrices]
    wide_matrices = [matrix / (matrix.norm() + 1e-7) for matrix in wide_matrices]
    gram = torch.stack([matrix @ matrix.T for matrix in wide_matrices])
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    product = None
    for remaining_steps in reversed(range(NEWTON_SCHULZ_STEPS)):
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        product = factor if product is None else factor @ product
        if remaining_steps:
            gram = factor @ gram @ factor
    assert product is not None
    return [
        transform @ wide if wide.shape == matrix.shape else wide.T @ transform.T
        for transform, wide, matrix in zip(product, wide_matrices, matrices, strict=True)
    ]


def normalize_matrices(matrices: list[Tensor]) -> list[Tensor]:
    """Scale each matrix to the Frobenius norm of an orthogonal matrix."""
    return [matrix * (min(matrix.shape) ** 0.5 / (matrix.norm() + 1e-7)) for matrix in matrices]


class MuonAdamW(torch.optim.Optimizer):
    """Groups with `muon=True` take Muon's update, scaled to suit AdamW's learning rate; the others take AdamW's.

    With `whiten=False` the update has the norm of Muon's, and keeps the direction of the momentum.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {**defaults, "muon": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if params := [param for param in group["params"] if param.grad is not None]:
                (self._apply_muon if group["muon"] else self._apply_adamw)(params, group)
        return loss

    def _apply_muon(self, params: list[Any], group: dict[str, Any]) -> None:
        updates_by_size = defaultdict(list)
        for param in params:
            if not self.state[param]:
                self.state[param]["momentum"] = torch.zeros_like(param)
            momentum_buffer = self.state[param]["momentum"].lerp_(param.grad, 1 - group["momentum"])
            nesterov_update = param.grad.lerp(momentum_buffer, group["momentum"])
            updates_by_size[min(param.shape), param.device].append((param, nesterov_update))
        for pairs in updates_by_size.values():
            transform = orthogonalize if group.get("whiten", True) else normalize_matrices
            for (param, _), update in zip(pairs, transform([update for _, update in pairs]), strict=True):
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.add_(update, alpha=-group["lr"] * 0.2 * max(param.shape) ** 0.5)

    def _apply_adamw(self, params: list[Any], group: dict[str, Any]) -> None:
        for param in params:
            if not self.state[param]:
                self.state[param].update(
                    step=torch.zeros(()), mean=torch.zeros_like(param), square=torch.zeros_like(param)
                )
        first_moments, second_moments, step_counts = (
            [self.state[param][name] for param in params] for name in ("mean", "square", "step")
        )
        beta1, beta2 = group["betas"]
        hyperparameters = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        grads = [param.grad for param in params]
        adamw(
            params,
            grads,
            first_moments,
            second_moments,
            [],
            step_counts,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            **hyperparameters,
        )


def _list_linear_weights(module: nn.Module) -> list[Tensor]:
    return [layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)]


def create_muon_optimizer(model: Any, args: Any) -> MuonAdamW:
    """Create the optimizer for a `ReLITForCausalLM`, from `ReLITTrainingArguments`."""
    adapter = model.adapter
    projection_weights, block_weights = map(_list_linear_weights, (adapter.get_input_projections(), adapter.block))
    muon_options = {"muon": True, "weight_decay": args.weight_decay}
    block_weights += [weight for module in adapter.get_extra_muon_modules() for weight in _list_linear_weights(module)]
    head_weights = list(adapter.head.parameters()) if model.config.readout_spec.has_class_head else []
    assigned_weights = {*projection_weights, *block_weights, *head_weights}
    groups = [
        {"params": [*projection_weights, *block_weights] if args.whiten_projection else block_weights, **muon_options},
        {
            "params": [
                weight for weight in adapter.parameters() if weight.requires_grad and weight not in assigned_weights
            ]
        },
        {
            "params": [weight for weight in model.model.backbone.parameters() if weight.requires_grad],
            "lr": args.learning_rate * JOINT_LORA_RATE_SCALE,
        },
    ]
    if head_weights:
        groups.append({"params": head_weights, "lr": args.learning_rate * CLASS_HEAD_LEARNING_RATE_SCALE})
    if not args.whiten_projection:
        groups.append({"params": projection_weights, **muon_options, "whiten": False})
    betas = args.adam_beta1, args.adam_beta2
    return MuonAdamW(groups, args.learning_rate, betas, args.adam_epsilon, momentum=args.muon_momentum)
