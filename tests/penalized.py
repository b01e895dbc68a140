"""Apart from blockwise.py, since a method that is kept from the compiler loads it on import."""

import blockwise
import torch


class Gan(blockwise.Gan):
    @torch.compiler.disable
    def penalty(self, real):
        real = real.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(real).sum(), real, create_graph=True)
        return slope.square().sum() / 10
