"""Uses an autograd function of its own, TorchScript, export and a compiled function."""

import torch
from torch import nn


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return 3 * x**2 * gradient


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x).sigmoid() * x


@torch.no_grad()
def evaluate(model, x):
    output = model(x)
    return output.tolist(), output.requires_grad


@torch.compile(backend="eager")
def swish(x):
    return x * x.sigmoid(), torch.compiler.is_compiling()


def main():
    torch.manual_seed(0)
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    Cube.apply(x).sum().backward()
    model = Gate()
    scripted = torch.jit.script(model)
    exported = torch.export.export(model, (torch.ones(2),)).module()
    ones = torch.ones(2)
    return x.grad, evaluate(scripted, ones), evaluate(exported, ones), swish(ones)


if __name__ == "__main__":
    print(f"result: {main()}")
