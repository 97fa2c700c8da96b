"""The PopTorch names that structio leaves out."""

from collections.abc import Collection
from typing import NoReturn

from structio.errors import Error, did_you_mean

OMITTED_GLOBALS = frozenset(
    """trainingModel optim identity_loss recomputationCheckpoint
    Block BeginBlock BlockFunction removeBlocks Stage Phase AutoStage PipelinedExecution
    ShardedExecution ParallelPhasedExecution SerialPhasedExecution Liveness CPU NameScope custom_op
    serializedMatMul MatMulSerializationMode MultiConv MultiConvPlanType OverlapMode
    set_overlap_for_input set_overlap_for_output ctc_beam_search_decoder fps nearest
    ConnectionType SyncPattern RecoverableError UnrecoverableError ipuHardwareIsAvailable
    ipuHardwareVersion setLogLevel DataLoader DataLoaderMode AsynchronousDataAccessor
    SharingStrategy TensorLocationSettings ReductionType MeanReductionStrategy CommGroupType
    VariableRetrievalMode PoplarExecutor profiling""".split()
)
OMITTED_OPTIONS = frozenset(
    """Training Precision Distributed Jit TensorLocations inputReplicaGrouping broadcastBuffers
    updatableNamedBuffers connectionType useIpuModel useIpuId useOfflineIpuTarget
    setAvailableMemoryProportion setExecutionStrategy anchorTensor autoRoundNumIPUs
    enableProfiling enableStableNorm enableSyntheticData loadFromFile logDir modelName
    showCompilationProgressBar syncPattern""".split()
)
OMITTED_METHODS = frozenset(
    """setOptimizer loadExecutable copyWeightsToHostIfNeeded copyNamedBuffersToDevice
    getPerfCounters getTensorNames getAnchoredTensor rng_state""".split()
)


class OmittedName(Error, AttributeError):
    """A PopTorch name was used that structio does not have."""


def refuse_name(
    owner: str, name: str, omitted: Collection[str], known: Collection[str] = ()
) -> NoReturn:
    """Raise the error for a missing attribute, pointing PopTorch users to their page."""
    if name in omitted:
        raise OmittedName(
            f"{owner}.{name} is a part of PopTorch that structio leaves out. "
            'See "Moving from PopTorch" (docs/poptorch.md) for what to use instead.'
        )
    hint = "" if name.startswith("_") else did_you_mean(name, known)
    raise AttributeError(f"{owner} has no attribute {name!r}.{hint}")
