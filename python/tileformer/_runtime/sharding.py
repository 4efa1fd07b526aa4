"""What sharding does to a module and its tensors."""

from torch import Tensor, nn

_HOME = "torch.distributed."


def own_class(module: nn.Module) -> type[nn.Module]:
    """Its class, or the one from which `fully_shard` or `replicate` has derived that."""
    cls = type(module)
    if not cls.__module__.startswith(_HOME) or len(cls.__bases__) != 2:
        return cls
    mixin, base = cls.__bases__
    is_mixin = mixin.__module__.startswith(_HOME) and not issubclass(mixin, nn.Module)
    return base if is_mixin and cls.__name__.endswith(base.__name__) else cls


def set_own_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """A sharded module gets the class that it would have if it had been sharded afterwards."""
    former, own = type(module), own_class(module)
    if former is not own:
        name = former.__name__.removesuffix(own.__name__) + cls.__name__
        kept = {k: v for k, v in vars(former).items() if k in ("__module__", "__deepcopy__")}
        cls = type(name, (former.__bases__[0], cls), kept)
    module.__class__ = cls


def is_gathered_for_calls(module: nn.Module) -> bool:
    """FSDP2 holds its parameters, which are plain tensors only during a call."""
    return bool(module.__dict__.get("_is_fsdp_managed_module"))


def is_partitioned(module: nn.Module) -> bool:
    """ZeRO-3 holds its parameters, which have no shape between calls."""
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def is_zeros_leaf(module: nn.Module) -> bool:
    return bool(module.__dict__.get("_z3_leaf"))


def arrived(x: Tensor) -> Tensor:
    """A plain tensor for a collective's pending result, which tensor parallelism hands on."""
    is_pending = type(x) is not Tensor and type(x).__name__ == "AsyncCollectiveTensor"
    return x.clone() if is_pending else x  # its `wait` would leave autograd's graph
