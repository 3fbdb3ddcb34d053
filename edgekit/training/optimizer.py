"""The optimizer and its learning rate schedule."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR

from edgekit.config.matched import DEFAULT_MATCHED
from edgekit.config.recipe import OptimizerConfig, Recipe, ScheduleConfig
from edgekit.models.model import Model

_DEFAULT_HEAD_LR = {"adam": 5e-3, "adamw": 5e-3, "sgd": 0.1}
# The head starts late and untrained, so by default it has a complete schedule of its own.
_HEAD_SCHEDULE = ScheduleConfig(decay="cosine", warmup=0.1)


def build_optimizer(
    model: Model,
    loss: nn.Module,
    recipe: Recipe,
    head_start_step: int,
    total_steps: float,
    completed_steps: int = 0,
) -> tuple[optim.Optimizer, LambdaLR]:
    """Build the optimizer and the per-step scheduler of a recipe.

    Args:
        model: The detector and its head.
        loss: The module that holds any trainable parameters of the loss.
        recipe: The source of `optimizer`, `schedule` and `matched`.
        head_start_step: The first step that trains the head.
        total_steps: The length of the run. If it is infinite or negative, rates stay at their peak.
        completed_steps: The number of steps that an earlier optimizer has taken.

    Returns:
        The optimizer and its scheduler.
    """
    settings, matched = recipe.optimizer, recipe.matched or DEFAULT_MATCHED
    pretrained = set(model.detector.pretrained_parameters())
    parameters = list(model.detector.parameters())
    backbone_lr = settings.lr if settings.backbone_lr is None else settings.backbone_lr
    groups = _group_by_decay((p for p in parameters if p not in pretrained), settings.lr, settings)
    groups += _group_by_decay((p for p in parameters if p in pretrained), backbone_lr, settings)
    if model.head and matched.schedule == "shared":
        groups += _group_by_decay(model.head.parameters(), matched.lr or settings.lr, settings)
    main_schedule = partial(compute_lr_factor, recipe.schedule, 0, total_steps)
    schedules = [main_schedule] * len(groups)
    if model.head and matched.schedule == "own":
        head_lr = matched.lr or _DEFAULT_HEAD_LR[settings.name]
        groups.append({"params": [*model.head.parameters()], "lr": head_lr, "weight_decay": 0.0})
        schedules.append(partial(compute_lr_factor, _HEAD_SCHEDULE, head_start_step, total_steps))
    if loss_parameters := [p for p in loss.parameters() if p.requires_grad]:
        groups.append({"params": loss_parameters, "lr": settings.lr, "weight_decay": 0.0})
        schedules.append(main_schedule)

    optimizer: optim.Optimizer
    if settings.name == "sgd":
        optimizer = optim.SGD(groups, momentum=settings.momentum, fused=settings.fused or None)
    else:
        optimizer_class = optim.AdamW if settings.name == "adamw" else optim.Adam
        kernels: dict[str, Any] = {"fused": True} if settings.fused else {"foreach": True}
        optimizer = optimizer_class(groups, betas=settings.betas, **kernels)
    # A scheduler's state dict omits lambdas, but would include any other callable.
    lr_lambdas = [lambda step, f=schedule: f(step + completed_steps) for schedule in schedules]
    return optimizer, LambdaLR(optimizer, lr_lambdas)  # type: ignore[arg-type]


def compute_lr_factor(
    schedule: ScheduleConfig, start_step: int, end_step: float, step: int
) -> float:
    """Return the learning rate at `step` as a fraction of its peak.

    Args:
        schedule: The warm-up and the decay.
        start_step: The first step of the schedule.
        end_step: The step after its last. If that is unknown, the factor is 1.
        step: The current step.
    """
    if not start_step < end_step < math.inf:
        return 1.0
    elapsed, length = max(step - start_step, 0), end_step - start_step
    warmup_steps = int(schedule.warmup * length)
    if elapsed < warmup_steps:
        return (elapsed + 1) / (warmup_steps + 1)
    progress = (elapsed - warmup_steps) / (length - warmup_steps)
    match schedule.decay:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return (1 - progress) ** schedule.power
        case "steps":
            milestone_steps = (round(milestone * length) for milestone in schedule.milestones)
            return 0.1 ** sum(elapsed >= milestone_step for milestone_step in milestone_steps)
        case "none":
            return 1.0


def _group_by_decay(
    parameters: Iterable[nn.Parameter], lr: float, settings: OptimizerConfig
) -> list[dict[str, Any]]:
    """Return a parameter group for each weight decay among the trainable `parameters`."""
    by_decay: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            has_decay = settings.decay_biases or parameter.ndim > 1
            by_decay.setdefault(settings.weight_decay * has_decay, []).append(parameter)
    return [{"params": group, "lr": lr, "weight_decay": decay} for decay, group in by_decay.items()]
