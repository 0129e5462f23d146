"""PopXL's operations."""

# ruff: noqa: F401
from ...unsupported import missing_names
from . import collectives, var_updates
from .activations import gelu, gelu_, geluerf, geluerf_, relu, relu_, softmax, swish, swish_, tanh
from .arithmetic import (
    abs,
    add,
    add_,
    cast,
    ceil,
    clamp,
    clip,
    cos,
    div,
    exp,
    exp_,
    floor,
    fmod,
    increment_mod,
    increment_mod_,
    log,
    log2,
    maximum,
    mul,
    negate,
    pow,
    sign,
    sin,
    sqrt,
    sub,
)
from .call import CallSiteInfo, call, call_with_info
from .conditional import conditional
from .conv import average_pool, conv, conv_transpose, max_pool
from .indexing import (
    dynamic_slice,
    dynamic_update,
    dynamic_update_,
    gather,
    onehot,
    scatter,
    tied_gather,
)
from .layout import (
    concat,
    concat_,
    detach,
    detach_,
    flatten,
    flatten_,
    identity,
    init,
    rename,
    reshape,
    reshape_,
    slice,
    slice_,
    split,
    squeeze,
    subsample,
    transpose,
    transpose_,
)
from .logic import (
    equal,
    greater,
    isfinite,
    isinf,
    isnan,
    logical_and,
    logical_not,
    logical_or,
    where,
)
from .matmul import matmul
from .negative_log_likelihood import nll_loss, nll_loss_with_softmax_grad
from .norms import group_norm, layer_norm
from .print_tensor import print_tensor
from .random import dropout, random_normal, random_uniform, shaped_dropout, split_random_seed
from .reductions import (
    argmax,
    argmin,
    cumsum,
    l1,
    l2,
    lamb_square,
    logsum,
    logsumexp,
    max,
    mean,
    min,
    prod,
    sum,
    sumsquare,
    topk,
)
from .repeat import repeat, repeat_with_info
from .scaled_add import scaled_add, scaled_add_
from .transfers import (
    host_load,
    host_store,
    io_tile_copy,
    ipu_copy,
    remote_code_load,
    remote_load,
    remote_load_,
    remote_store,
)

__getattr__ = missing_names("popxl.ops")
