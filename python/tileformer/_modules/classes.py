"""tileformer's modules, by the `torch.nn` classes that they replace."""

from torch import nn

from .encoder import TransformerEncoder
from .replacement import IN_A_LAYER

REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    **IN_A_LAYER,
    nn.TransformerEncoder: TransformerEncoder,
}
