"""Factories that break expbench's own parallelism in their rank, for verification to catch."""

import torch
from plain import mlp, workload
from torch import nn

import expbench


def untied_by_the_pipeline(batch_size):
    from expbench.parallel.pipeline.ties import Ties

    Ties.sum_gradients = lambda self: None
    return workload(batch_size)


def untied_by_tensor_parallelism(batch_size):
    from expbench.parallel import tensor

    tensor._tie_again = lambda model, names: None
    made = workload(batch_size)
    made.tp_plan = {"*": "colwise_gather_output"}
    return made


def never_clipped(batch_size):
    from expbench.engine import step

    step.clip_gradients = lambda *_: None
    return workload(batch_size)


def wrong_from_the_fourth_step(batch_size):
    """One small gradient, by a tenth of a percent, on one rank."""
    from expbench.engine.step import TrainStep

    backpropagate, calls = TrainStep.backpropagate, []

    def spoiled(self, *args):
        losses = backpropagate(self, *args)
        calls.append(None)
        if len(calls) >= 4 and torch.distributed.get_rank() == 1:
            self.parameters[3].grad *= 1.001
        return losses

    TrainStep.backpropagate = spoiled
    return mlp(batch_size)


def not_a_number(batch_size):
    def batch(size, generator):
        return torch.full((size, 4), torch.nan), None

    return expbench.Workload(nn.Linear(4, 4), batch)
