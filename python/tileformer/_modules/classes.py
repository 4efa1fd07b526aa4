"""tileformer's modules, by the `torch.nn` classes that they replace."""

from torch import nn

from .transformer import IN_A_TRANSFORMER, Transformer

REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    **IN_A_TRANSFORMER,
    nn.Transformer: Transformer,
}
