"""Apart from blockwise.py, since a method that is kept from the compiler loads it on import."""

import blockwise
import torch


def penalty(critic, real):
    real = real.clone().requires_grad_()
    (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
    return slope.square().sum() / 10


class Gan(blockwise.Gan):
    @torch.compiler.disable
    def penalty(self, real):
        return penalty(self.critic, real)


class InlineGan(blockwise.Gan):
    def penalty(self, real):
        return torch.compiler.disable(penalty)(self.critic, real)
