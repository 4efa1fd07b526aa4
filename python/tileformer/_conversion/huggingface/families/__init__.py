"""The classes that `convert` gives to transformers' modules. A family is a file."""

from .bert import BertEncoder, BertLayer
from .distilbert import Transformer, TransformerBlock
from .roberta import RobertaEncoder, RobertaLayer
from .vit import ViTLayer

_CLASSES = (
    *(BertLayer, RobertaLayer, TransformerBlock, ViTLayer),
    *(BertEncoder, RobertaEncoder, Transformer),
)
REPLACEMENTS: dict[type, type] = {cls.__bases__[1]: cls for cls in _CLASSES}
