"""PopTorch's enumerations, with the SDK's names and values."""

from enum import Enum, IntEnum

from .errors import module_getattr

__getattr__ = module_getattr("poptorch.enums")


class AutoStage(IntEnum):
    SameAsIpu = 0
    AutoIncrement = 1


class ConnectionType(IntEnum):
    Always = 0
    OnDemand = 1
    Never = 2


class DataLoaderMode(IntEnum):
    Sync = 0
    Async = 1
    AsyncRebatched = 2


class MatMulSerializationMode(Enum):
    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class MeanReductionStrategy(IntEnum):
    Running = 0
    Post = 1
    PostAndLoss = 2


class OutputMode(IntEnum):
    Final = 0
    EveryN = 1
    All = 2
    Sum = 3
    Default = 4


class ReductionType(IntEnum):
    Sum = 0
    Mean = 1
    NoReduction = 2


class SharingStrategy(IntEnum):
    SharedMemory = 0
    FileSystem = 1
    Fork = 2
    ForkServer = 3


class SyncPattern(IntEnum):
    Full = 0
    SinglePipeline = 1
    ReplicaAndLadder = 2
