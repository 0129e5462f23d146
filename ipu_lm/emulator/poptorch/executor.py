"""The host's side of a wrapped model: compiling, attaching, and copying state to and fro."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch

from ipu_lm.emulator.machine import Attachment

from . import hardware, lazy_weights, optim
from .arguments import Call, bind, first_micro_batch, matching_tensors, replace_tensors, tensors_in
from .capture import capture, host_variables
from .enums import ConnectionType, MeanReductionStrategy, OutputMode
from .errors import located, logger, not_emulated, refusal, require
from .executable import Executable
from .hyperparameters import OptimizerSpec, read_optimizer
from .options import Options

VERSION = "3.4.0+emulated"


class PoplarExecutor:
    """What `trainingModel` and `inferenceModel` return."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options | None,
        training: bool,
        poptorch_version: str,
        optimizer: torch.optim.Optimizer | None = None,
        user_model: torch.nn.Module | None = None,
    ) -> None:
        self._user_model = model if user_model is None else user_model
        self._model, self._training = model, training
        self._options = _adopt(options, training)
        self._signature = inspect.signature(model.forward)
        self._executable: Executable | None = None
        self._attachment: Attachment | None = None
        self._host_weights_are_stale = False
        # Counts a trainer's copies to the host; an inference model holds the last that it saw.
        self._weights_version = 0
        self._seed = [self._options.random_seed] if self._options.exists("random_seed") else None
        self._optimizer: Any = None
        self._spec: OptimizerSpec | None = None
        if training:
            self.setOptimizer(optimizer or optim.SGD(self._user_model.parameters(), lr=0.01))
            lazy_weights.watch(self._user_model, self)

    @property
    def model(self) -> torch.nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if name == "_user_model" or not hasattr(self._user_model, name):
            raise not_emulated(f"PoplarExecutor.{name}")
        return getattr(self._user_model, name)

    def __repr__(self) -> str:
        return repr(self._user_model)

    # Compiling and running

    def isCompiled(self) -> bool:
        return self._executable is not None

    @property
    def _compiled(self) -> Executable:
        if self._executable is None:
            raise refusal("The model has not been compiled yet, or has been destroyed.")
        return self._executable

    def compile(self, *args: Any, **kwargs: Any) -> None:
        call = bind(self._signature, args, kwargs)
        if self.isCompiled():
            logger.warning("compile() does nothing: the model is compiled already.")
            return
        options = self._options
        example = first_micro_batch(call, options._micro_batches)
        graph, self._layout = capture(
            self._model, example, options._execution_strategy, self._training
        )
        executable = Executable(graph, options, self._spec, self._group_numbers())
        self._ipus = hardware.ipus_to_reserve(executable.ipus, options)
        # An offline target has just the IPUs that the program uses.
        executable.record_in_cache(self._ipus or executable.ipus)
        # Later calls are held to these shapes, types and Python values.
        shapes = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors_in(call)]
        self._first_call: Call = replace_tensors(call, shapes)
        if self._seed:
            executable.rng_state = [self._seed[0], 0]
        # With OnDemand too, the SDK loads the program at once, and so attaches.
        if options.connection_type != ConnectionType.Never:
            self._attachment = hardware.attach(self._ipus)
        self._executable = executable
        if self._attachment:
            self._load_device()

    def _group_numbers(self) -> dict[str, int]:
        names = {id(tensor): name for name, tensor in host_variables(self._model).items()}
        numbers = {}
        for number, group in enumerate(self._optimizer.param_groups if self._training else ()):
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise refusal(
                        f"The optimiser's group {number} holds a tensor of another model."
                    )
                numbers[names[id(parameter)]] = number
        return numbers

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._require_online()
        if not self.isCompiled():
            self.compile(*args, **kwargs)
        if not self._attachment:
            self.attachToDevice()
        if not self._training:
            self._follow_trainer()
        call = bind(self._signature, args, kwargs)
        inputs = matching_tensors(self._first_call.args, call.args, "args")
        inputs += matching_tensors(self._first_call.kwargs, call.kwargs, "kwargs")
        self._write_optimizer_state()
        outputs = self._compiled.run(inputs)
        self._host_weights_are_stale = self._training
        if self._state_keeper:
            self._state_keeper.host_state_is_dirty = True
        for output in outputs:
            output.backward = _refuse_backward  # type: ignore[method-assign]
        return self._layout.fill(outputs)

    def _follow_trainer(self) -> None:
        """Pick up newly trained weights, if the model was wrapped for training before this."""
        trainer = lazy_weights.trainer_of(self._user_model)
        if trainer is not None:
            trainer.copyWeightsToHostIfNeeded()
            if self._weights_version != trainer._weights_version:
                self.copyWeightsToDevice()
                self._weights_version = trainer._weights_version

    # The device

    def isAttachedToDevice(self) -> bool:
        return self._attachment is not None

    def _require_online(self) -> None:
        require(
            self._options.connection_type != ConnectionType.Never,
            "With an offline target (ConnectionType.Never) a model can only be compiled.",
        )

    def attachToDevice(self) -> None:
        executable = self._compiled
        self._require_online()
        if self._attachment:
            raise refusal("The model is already attached.")
        self._attachment = hardware.attach(self._ipus)
        if executable.updater:
            executable.updater.send_scalars()
        self._load_device()

    def _load_device(self) -> None:
        self.copyWeightsToDevice()
        self._send_hyperparameters()
        if keeper := self._state_keeper:
            keeper.ipu_state_is_dirty = keeper.has_state()
            keeper.host_state_is_dirty = not keeper.has_state()
            self._write_optimizer_state()

    def detachFromDevice(self) -> None:
        if not (self._compiled and self._attachment):
            raise refusal("The model is not attached.")
        self._release_device()

    def _release_device(self) -> None:
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer_state()
        if self._attachment:
            self._attachment.detach()
        self._attachment = None

    def destroy(self) -> None:
        """Free the IPUs and unwrap the model. As in the SDK, before compiling it does nothing."""
        if self.isCompiled():
            self._release_device()
            self._executable = None
            if self._training:
                lazy_weights.release(self._user_model)

    @property
    def rng_state(self) -> list[int]:
        """The seed, then the generator's position. Setting the seed alone starts it afresh."""
        return list(self._compiled.rng_state)

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        if len(state) > 2:
            raise refusal("This rng_state does not come from the emulator.")
        self._compiled.rng_state = [*state, 0][:2]

    # Weights

    def copyWeightsToHostIfNeeded(self) -> bool:
        stale = self._host_weights_are_stale
        if stale:
            self.copyWeightsToHost()
        return stale

    def copyWeightsToHost(self) -> None:
        trained = self._attached().read_variables()
        self._host_weights_are_stale = False
        host = host_variables(self._model)
        for name, tensor in trained.items():
            host[name].data.copy_(tensor)
        self._weights_version += 1

    def copyWeightsToDevice(self) -> None:
        """Upload the host's weights, even if the device's are newer."""
        executable = self._attached()
        self._host_weights_are_stale = False
        self._read_optimizer_state()
        executable.write_variables(host_variables(self._model))

    def copyNamedBuffersToDevice(self) -> None:
        """Upload the host's values of the updatable buffers, and leave the other variables."""
        executable = self._attached()
        names = self._options._Popart.options.get("updatableNamedBuffers")
        if names is None:
            raise refusal("No buffers were named with Options.updatableNamedBuffers.")
        self._host_weights_are_stale = False
        self._read_optimizer_state()
        buffers = dict(self._model.named_buffers())
        executable.write_variables({name: buffers[name] for name in names})

    def _attached(self) -> Executable:
        executable = self._compiled
        if not self._attachment:
            raise refusal("Weights can be copied only while the model is attached.")
        return executable

    def load_state_dict(self, state_dict: dict[str, torch.Tensor], strict: bool = True) -> Any:
        report = self._user_model.load_state_dict(state_dict, strict)
        if self._attachment:
            self.copyWeightsToDevice()
        return report

    # The optimiser

    @property
    def _state_keeper(self) -> optim.Optimizer | None:
        """The optimiser, if it is from `poptorch.optim`. torch's keep no state of the device."""
        return self._optimizer if isinstance(self._optimizer, optim.Optimizer) else None

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Send changed hyperparameters, or newly loaded state, to the device."""
        if not self._training:
            raise refusal("An inference model has no optimiser.")
        spec = read_optimizer(optimizer)
        if spec.algorithm.accum_type == torch.float16:
            self._use_running_mean()
        if self._executable and self._executable.updater:
            self._executable.updater.spec.check_replacement(spec)
        swapped = self.isCompiled() and optimizer is not self._optimizer
        if swapped and self._state_keeper:
            self._read_optimizer_state()
            self._state_keeper._fetch_device_state = None
        self._optimizer, self._spec = optimizer, spec
        if keeper := self._state_keeper:
            keeper.ipu_state_is_dirty |= swapped
            keeper._fetch_device_state = self._read_optimizer_state
        if self._attachment:
            self._send_hyperparameters()
            self._write_optimizer_state()

    def _use_running_mean(self) -> None:
        """PopTorch chooses this for float16 accumulators, where a sum could overflow."""
        running, training = MeanReductionStrategy.Running, self._options.Training
        if (
            self.isCompiled()
            and training.meanAccumulationAndReplicationReductionStrategy != running
        ):
            raise ValueError(located("A float16 accum_type must be chosen before compiling."))
        self._options._freeze(False)
        training.setMeanAccumulationAndReplicationReductionStrategy(running)
        self._options._freeze()

    def _send_hyperparameters(self) -> None:
        updater = self._compiled.updater
        if updater and self._spec and self._spec != updater.spec:
            updater.replace(self._spec)

    def _read_optimizer_state(self) -> None:
        if (keeper := self._state_keeper) and keeper.host_state_is_dirty:
            assert self._compiled.updater
            keeper.set_state_dict(self._compiled.updater.read_state())
            keeper.ipu_state_is_dirty = False

    def _write_optimizer_state(self) -> None:
        if (keeper := self._state_keeper) and keeper.ipu_state_is_dirty:
            assert self._compiled.updater
            if keeper.has_state():
                self._compiled.updater.write_state(keeper.get_state_dict())
            keeper.ipu_state_is_dirty = False


def _adopt(options: Options | None, training: bool) -> Options:
    """Freeze the caller's options, and return a frozen copy with the output mode decided."""
    options = Options() if options is None else options
    if not isinstance(options, Options):
        raise refusal(f"options must be a poptorch.Options, not {type(options).__name__}.")
    options._freeze()
    if not training and options.Training.gradient_accumulation != 1:
        raise refusal("An inference model needs gradientAccumulation 1. Use deviceIterations.")
    own = options.clone()
    if own.defaultOutputMode():
        own.outputMode(OutputMode.Final if training else OutputMode.All)
    own._freeze()
    return own


def _refuse_backward(*_: Any, **__: Any) -> None:
    raise refusal("An output has no backward(): a training model runs it as part of each call.")


def _unwrapped(model: Any) -> torch.nn.Module:
    return model.model if isinstance(model, PoplarExecutor) else model


def trainingModel(
    model: Any, options: Options | None = None, optimizer: torch.optim.Optimizer | None = None
) -> PoplarExecutor:
    """Wrap a model whose `forward` returns a loss. A call runs forward, backward and update."""
    model = _unwrapped(model)
    if lazy_weights.is_wrapped(model):
        raise RuntimeError(
            located("The model is already wrapped for training: destroy() it first.")
        )
    return PoplarExecutor(copy.copy(model), options, True, VERSION, optimizer, model)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(copy.copy(_unwrapped(model)), options, False, VERSION)
