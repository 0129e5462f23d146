"""Calls the C kernels as built for a 64-bit Arm CPU, in a process that qemu emulates."""

import ctypes
import mmap
import shutil
import struct
import subprocess
from pathlib import Path

from torch import Tensor

from ipu_lm.backends.torch.kernels import library

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# As in arm_server.c.
ADDRESS, SIZE, INTEGERS, DOUBLES, NAME = 2**36, 2**26, 12, 2, 32


def is_available():
    return all(map(shutil.which, (COMPILER, EMULATOR)))


class EmulatedLibrary:
    """Passes arguments through a file that both processes map."""

    def __init__(self, folder):
        program, shared = folder / "server", folder / "arguments"
        sources = [path for path in library.SOURCES if path.suffix == ".c"]
        sources.append(Path(__file__).with_name("arm_server.c"))
        flags = *library.FLAGS, *library.OWN_THREADS, "-rdynamic"
        subprocess.run([COMPILER, *flags, *sources, "-lm", "-o", program], check=True)
        with shared.open("w+b") as file:
            file.truncate(SIZE)
            self._memory = mmap.mmap(file.fileno(), SIZE)
        command = EMULATOR, "-L", "/usr/aarch64-linux-gnu", program, shared
        self._server = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.called = set()

    def __enter__(self):
        return self._server.__enter__()

    def __exit__(self, *exception):
        return self._server.__exit__(*exception)

    def call(self, name, arguments):
        self.called.add(name)
        self._memory.seek(0)
        storages, integers, doubles = {}, [], []
        for letter, value in zip(library.SIGNATURES[name], arguments):
            if isinstance(value, Tensor):
                storage, (address, *fields) = value.untyped_storage(), library.describe(value)
                place = storage.data_ptr(), storage.nbytes()
                if place not in storages:
                    storages[place] = self._put(ctypes.string_at(*place))
                address += ADDRESS + storages[place] - storage.data_ptr()
                value = ADDRESS + self._put(struct.pack("10q", address, *fields))
            (doubles if letter == "d" else integers).append(value or 0)
        integers, doubles = (*integers, *[0] * INTEGERS)[:INTEGERS], (*doubles, 0, 0)[:DOUBLES]
        layout = f"{NAME}s{INTEGERS}q{DOUBLES}d"
        self._server.stdin.write(struct.pack(layout, name.encode(), *integers, *doubles))
        (result,) = struct.unpack("q", self._server.stdout.read(8))
        for (address, size), offset in storages.items():
            ctypes.memmove(address, self._memory[offset : offset + size], size)
        return result

    def _put(self, content):
        offset = self._memory.tell()
        self._memory.write(content + bytes(-len(content) % 64))
        return offset
