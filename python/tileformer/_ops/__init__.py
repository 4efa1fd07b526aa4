"""The single kernels, with their gradients. The choice of path is made before these."""

from .. import _C
from .._runtime import extension
from .operators import released as released
from .reference import attention as _attention
from .reference import kernels as _kernels

if extension.RECORD:
    _C.set_op_references(
        _kernels.layer_norm_backward,
        _kernels.rms_norm_backward,
        _kernels.linear_backward,
        _attention.backward,
    )
