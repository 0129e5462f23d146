"""The Poplar SDK's Python APIs (PopXL and PopTorch), emulated on a CPU."""

from ipu_lm.emulator.launch import install, run_module, run_script

__all__ = ["install", "run_module", "run_script"]
