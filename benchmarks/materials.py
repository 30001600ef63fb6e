"""Finds or makes the peer, the checkpoints and the ceiling probe, in a folder outside the checkout."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.retyping import write_even_importances
from leyden.engine.loading import find_model

SHARED = Path(os.environ.get("LEYDEN_SHARED") or Path(__file__).resolve().parents[2] / "shared")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
_GIGABYTES = {"parrot": 1, "tiny": 1, "slice": 8, "full": 23}


def _tool(name: str) -> Path:
    path = SHARED / "tools" / name
    if not path.exists():
        sys.exit(f"{path} is missing; set LEYDEN_SHARED to the folder of shared material.")
    return path


class Materials:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def _run(self, command: list[str | Path]) -> None:
        log = self.folder / "make.log"
        with log.open("w") as file:
            if subprocess.run(command, stdout=file, stderr=subprocess.STDOUT).returncode:
                sys.exit(f"{' '.join(map(str, command))} failed; see {log}.")

    def _made(self, name: str, gigabytes: int, command: Callable[[Path], list[str | Path]]) -> Path:
        """A thing has its final name only once it is whole."""
        path, partial = self.folder / name, self.folder / f"partial-{name}"
        if not path.exists():
            arguments = command(partial)
            if shutil.disk_usage(self.folder).free < gigabytes * 1e9:
                sys.exit(f"Making {path} needs {gigabytes} GB of free disk.")
            print(f"Making {path}", file=sys.stderr)
            self._run(arguments)
            partial.rename(path)
        return path

    def peer(self) -> Path:
        folder = self.folder / "peer"
        if not all((folder / "build/bin" / f"llama-{name}").exists() for name in ("server", "perplexity", "quantize")):
            print(f"Building llama.cpp in {folder}; this takes about 10 minutes", file=sys.stderr)
            self._run([_tool("build_peer.sh"), folder])
        # GCC 12 takes AMX's configuration to be 8 bytes long and drops the rest, which ends the peer on such CPUs.
        source = folder / "source/ggml/src/ggml-cpu/amx/mmq.cpp"
        loading, keeping = "_tile_loadconfig(&tc);", 'asm volatile("" : : "m"(tc));'
        if keeping not in (text := source.read_text()) and loading in text:
            source.write_text(text.replace(loading, f"{keeping} {loading}"))
            self._run([_tool("build_peer.sh"), folder])
        return folder

    def avx2_kernels(self) -> Path:
        """A folder with the peer's CPU library, built as for a CPU that has only AVX2."""
        build = self.peer() / "build-avx2"
        if not (build / "bin/libggml-cpu.so").exists():
            print(f"Building llama.cpp's AVX2 kernels in {build}", file=sys.stderr)
            settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=OFF", "-DGGML_AVX2=ON", "-DLLAMA_BUILD_COMMON=OFF"]
            self._run(["cmake", "-S", f"{self.peer()}/source/", "-B", build, *settings])
            self._run(["cmake", "--build", build, "-j", str(os.cpu_count()), "--target", "ggml-cpu"])
        return build / "bin"

    def program(self, name: str) -> Path:
        return self.peer() / "build/bin" / name

    def aiperf(self) -> Path:
        """In an environment of its own, since it has 49 dependencies."""
        program = self.folder / "aiperf/bin/aiperf"
        if not program.exists():
            self._run([sys.executable, "-m", "venv", program.parents[1]])
            self._run([program.with_name("pip"), "install", "--no-compile", "aiperf==0.13.*"])
        return program

    def roofline(self) -> Path:
        flags = ["-O3", "-march=native", "-fopenmp"]
        (self.folder / "roofline").unlink(missing_ok=True)  # it must be built for this CPU
        return self._made("roofline", 0, lambda out: ["g++", *flags, _tool("roofline.cpp"), "-o", out])

    def checkpoint(self, size: str) -> Path:
        form = "bf16" if size == "parrot" else "nvfp4"
        make = [sys.executable, _tool("make_checkpoint.py"), size, form]
        return self._made(f"{size}-{form}", _GIGABYTES[size], lambda out: [*make, out])

    def drafter(self, kind: str) -> Path:
        make = [sys.executable, Path(__file__).with_name("random_drafter.py"), kind]
        return self._made(f"{kind}-nvfp4", 2, lambda out: [*make, out])

    def q4_0(self, size: str) -> Path:
        make, depth = [sys.executable, _tool("make_peer_gguf.py")], ["--full"] * (size == "full")
        name, gigabytes = f"{size}-q4_0.gguf", _GIGABYTES[size] + 4
        return self._made(name, gigabytes, lambda out: [*make, self.peer(), self.checkpoint("slice"), out, *depth])

    def _converter(self) -> list[str | Path]:
        return [sys.executable, self.peer() / "source/convert_hf_to_gguf.py"]

    def slice_nvfp4_gguf(self) -> Path:
        command = [*self._converter(), self.checkpoint("slice"), "--no-mtp"]
        return self._made("slice-nvfp4.gguf", 6, lambda out: [*command, "--outfile", out])

    def converted(self, model: str, form: str) -> Path:
        command = [*self._converter(), find_model(model), "--outtype", form]
        return self._made(f"{Path(model).name}-{form}.gguf", 1, lambda out: [*command, "--outfile", out])

    def gguf(self, checkpoint: Path, name: str, *flags: str) -> Path:
        return self._made(f"{name}.gguf", 1, lambda out: [*self._converter(), checkpoint, *flags, "--outfile", out])

    def quantised(self, gguf: Path, form: str) -> Path:
        command = [self.program("llama-quantize"), "--allow-requantize", gguf]
        if form.startswith(("IQ3", "Q2_K")):
            write_even_importances(gguf, importances := self.folder / "even.imatrix")
            command[1:1] = ["--imatrix", importances]
        return self._made(f"{gguf.stem}-{form}.gguf", 1, lambda out: [*command, out, form])

    def qwen_in(self, form: str) -> Path:
        command = [sys.executable, Path(__file__).with_name("retyping.py"), self.qwen_q4_k_m(), form]
        return self._made(f"qwen-slice-{form.lower()}.gguf", 4, lambda out: [*command, out])

    def qwen_q4_k_m(self) -> Path:
        """A slice of Qwen3.6-27B, through llama.cpp's converter and quantiser."""
        if (path := self.folder / "qwen-slice-q4_k_m.gguf").exists():
            return path
        config = SHARED / "models/Qwen3.6-27B-NVFP4-modelopt/config.json"
        write = [sys.executable, Path(__file__).with_name("qwen_slice.py"), config, self.checkpoint("tiny")]
        source = self._made("qwen-slice", 12, lambda out: [*write, out])
        convert = [*self._converter(), source, "--no-mtp", "--outtype", "bf16", "--outfile"]
        raw = self._made("qwen-slice-bf16.gguf", 12, lambda out: [*convert, out])
        shutil.rmtree(source)
        self._made(path.name, 4, lambda out: [self.program("llama-quantize"), raw, out, "Q4_K_M"])
        raw.unlink()
        return path
