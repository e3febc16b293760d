"""Reads a compiled kernel's resources and instructions, with the tools that come with Triton."""

import re
import subprocess
import tempfile

import triton

from llm_engine.backends.cuda.ptxas import find_ptxas

# A matrix instruction's family, and its depth: HGMMA.64x256x16, or HMMA.16816.
MATRIX = re.compile(r"\b([HQ]GMMA|[HQ]MMA)\.(?:\d+x\d+x|168)(\d+)")


def _run(kernel, form, *command):
    with tempfile.NamedTemporaryFile() as file:
        content = kernel.asm[form]
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        done = subprocess.run([*command, file.name], text=True, capture_output=True, check=True)
        return done.stdout + done.stderr


def resources(kernel):
    usage = _run(kernel, "cubin", triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    return {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
    }


def describe(kernel):
    code = _run(kernel, "cubin", triton.knobs.nvidia.nvdisasm.path, "-c", "--no-dataflow")
    return resources(kernel) | {
        "wide_loads": len(re.findall(r"\bLDG\S*\.128|\bUTMALDG", code)),
        "async_loads": _async_loads(code),
        "wgmma": "GMMA" in code,
        "wgmma_of_registers": bool(re.search(r"GMMA\S* R\d+, R\d+,", code)),
        "overwrites_operands": _overwrites_operands(code.splitlines()),
        "mma": bool(re.search(r"\b[HQ]MMA", code)),
        "matrix_instructions": sorted({*map(" ".join, MATRIX.findall(code))}),
        "atomics": len(re.findall(r"\b(?:ATOM[GS]?|RED[G]?)\.", code)),
        "main_loops": [
            {
                "async_loads": _async_loads(loop),
                "spills": len(re.findall(r"\b(LDL|STL)", loop)),
                "bit_operations": len(re.findall(r"\b(LOP3|SHF|PRMT)\b", loop)),
            }
            for loop in _main_loops(code.splitlines())
        ],
    }


def _overwrites_operands(lines):
    """Whether a main loop writes a register that a wgmma may still be reading."""
    for loop in _main_loops(lines):
        groups = [set()]  # the operands of each group in flight, and of the one being issued
        for line in 2 * loop.splitlines():
            if found := re.search(r"GMMA\S* R\d+, (?:R(\d+),)?", line):
                groups[-1] |= {int(found[1]) + i for i in range(4) if found[1]}
                groups += [set()] * ("gsb0" in line)
            elif found := re.search(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", line):
                groups = groups[-1 - int(found[1], 16) :]
            elif found := re.search(r"([A-Z]\S+) (?:P\w, )?R(\d+)", line):
                width = 4 if re.search(r"\.(128|4)$", found[1]) else 1
                width += bool(re.search(r"\.(64|2|WIDE)\b", found[1]))
                if any(int(found[2]) + i in group for i in range(width) for group in groups):
                    return True
    return False


def serializes_wgmma(kernel):
    """Whether ptxas warns that it has made each wgmma wait for the one before."""
    ptxas = find_ptxas((9, 0)).path
    return "serialized" in _run(kernel, "ptx", ptxas, "-v", "--gpu-name=sm_90a", "-o", "/dev/null")


def _async_loads(code):
    return len(re.findall(r"\bLDGSTS\S*\.128|\bUTMALDG", code))


def _main_loops(lines):
    """The innermost loop around each matrix instruction."""
    labels, loops = {}, []
    for end, line in enumerate(lines):
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = end
        # A wait for a barrier spins at the end of the kernel, and jumps back unconditionally.
        if (branch := re.search(r"P\d+,? .*`\((\.L_x_\d+)\)", line)) and branch[1] in labels:
            loops.append(range(labels[branch[1]], end))
    around = [
        [loop for loop in loops if i in loop] for i, x in enumerate(lines) if MATRIX.search(x)
    ]
    innermost = {min(found, key=len) for found in around if found}
    return ["\n".join(lines[loop.start : loop.stop]) for loop in innermost]
