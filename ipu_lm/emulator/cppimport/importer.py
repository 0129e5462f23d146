"""The steps of a build, which Graphcore's examples-utils imports."""

from . import _compile

build_safely = is_build_needed = setup_module_data = _compile
