"""The C kernels, built by clang for ARM and run under qemu. Arguments travel in one block of memory."""

import ctypes
import struct
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from tiltyard.engine.kernels.native import build

PROGRAMS = "clang", "qemu-aarch64", "aarch64-linux-gnu-gcc"  # The last brings ARM's C library.
BASE, WORDS = 2**36, 20
# ARM passes whole numbers and reals in separate registers, so this one signature can call every kernel.
MAIN = f"""
#include <stdio.h>
#include <sys/mman.h>
int omp_get_max_threads(void) {{ return 3; }}
int main(void) {{
    long *w = mmap((void *){BASE}, 1 << 28, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    size_t size = fread(w, 1, 1 << 28, stdin);
    long (*volatile kernel)(float, {", ".join(["long"] * WORDS)}) = (void *)KERNEL;
    w[0] = kernel(*(float *)(w + {WORDS}), {", ".join(f"w[{at}]" for at in range(WORDS))});
    return fwrite(w, 1, size, stdout) != size;
}}
"""


@dataclass
class Library:
    folder: Path
    name: str
    head_size: int = 0

    def __getattr__(self, kernel):
        if not (program := self.folder / f"{self.name}-{self.head_size}-{kernel}").exists():
            flags = [flag for flag in build._FLAGS if flag.startswith(("-O", "-fno"))]
            command = ["clang", "--target=aarch64-linux-gnu", "-static", "-fopenmp-simd", *flags, f"-DKERNEL={kernel}"]
            source = f'#include "{Path(build.__file__).with_name(self.name)}.c"\n{MAIN}'
            command += [f"-DSIZE={self.head_size}", "-xc", "-", "-o", program, "-lm"]
            subprocess.run(command, input=source, text=True, check=True)
        return partial(run, program)


def run(program, *given):
    block, words, real, written = bytearray(8 * WORDS + 8), [], 0.0, []

    def place(address, size):
        block.extend(bytes(-len(block) % 64))
        block.extend(ctypes.string_at(address, size))
        return BASE + len(block) - size

    for part in given:
        if written and part is written[0][0]:  # A result that is added to in place.
            words.append(written[0][1])
        elif isinstance(part, torch.Tensor):
            written.append((part := part.contiguous(), address := place(part.data_ptr(), part.nbytes)))
            words.append(address)
        elif isinstance(part, float):
            real = part
        else:
            words.append(getattr(part, "value", part) or 0)
    if program.name.endswith("-pack"):  # This and the next take a matrix by its address and its strides.
        _, address, down, across, rows, depth, _ = words
        words[1] = place(address, 4 * ((rows - 1) * down + (depth - 1) * across + 1))
    if program.name.endswith("-packed_product"):
        _, address, down, across, *_, rows, _, depth, _ = words
        words[1] = place(address, 4 * ((rows - 1) * down + (depth - 1) * across + 1))
    if program.name.endswith("-product"):  # Its terms point to their own matrices.
        _, address, count, rows, outputs = words
        terms = (ctypes.c_long * (6 * count)).from_address(address)
        for at in range(0, len(terms), 6):
            x, pitch, depth, weight, down, across = terms[at : at + 6]
            terms[at] = place(x, 4 * ((rows - 1) * pitch + depth))
            terms[at + 3] = place(weight, 4 * ((outputs - 1) * down + (depth - 1) * across + 1))
        words[1] = place(address, 8 * len(terms))
    struct.pack_into(f"{WORDS}qf", block, 0, *words, *[0] * (WORDS - len(words)), real)
    after = subprocess.run(["qemu-aarch64", program], input=block, capture_output=True, check=True).stdout
    for part, address in written:
        ctypes.memmove(part.data_ptr(), after[address - BASE :][: part.nbytes], part.nbytes)
    return struct.unpack_from("i", after)[0]
